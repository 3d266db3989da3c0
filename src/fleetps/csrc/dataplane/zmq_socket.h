// Runs the data plane on a ZeroMQ socket. It calls the copy of libzmq that pyzmq has loaded.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "dataplane/data_plane.h"

namespace fleetps {

// How long the requests took, as `fleetps.server.status.RequestTimes` counts it.
struct RequestTimes {
  std::vector<int64_t> buckets;
  double total_s = 0;
};

class ZmqSocket {
 public:
  // `library` is a loaded file that has or needs libzmq. Throws std::runtime_error if it hides it.
  ZmqSocket(const std::string& library, void* router);

  // Serves until the monotonic clock reaches `until`, the plane stops, or a signal comes.
  RequestTimes run(DataPlane& plane, double until, const std::vector<double>& bounds_s);

 private:
  struct alignas(16) ZmqMessage {
    char opaque[64];
  };

  // Returns nothing if no message comes in time, and `errno` then says why.
  std::optional<Message> receive(double timeout_s);
  bool send(const Message& message);

  void* const router_;
  int (*setsockopt_)(void*, int, const void*, size_t);
  int (*send_)(void*, const void*, size_t, int);
  int (*msg_init_)(ZmqMessage*);
  int (*msg_init_data_)(ZmqMessage*, void*, size_t, void (*)(void*, void*), void*);
  int (*msg_recv_)(ZmqMessage*, void*, int);
  int (*msg_send_)(ZmqMessage*, void*, int);
  int (*msg_more_)(const ZmqMessage*);
  int (*msg_close_)(ZmqMessage*);
  void* (*msg_data_)(ZmqMessage*);
  size_t (*msg_size_)(const ZmqMessage*);
};

}  // namespace fleetps
