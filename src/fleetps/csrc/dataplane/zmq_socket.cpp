#include "dataplane/zmq_socket.h"

#include <dlfcn.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <ctime>
#include <memory>
#include <stdexcept>

namespace fleetps {
namespace {

constexpr int kDontWait = 1, kSendMore = 2, kReceiveTimeout = 27;  // From zmq.h.

double monotonic_s() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + 1e-9 * time.tv_nsec;
}

}  // namespace

ZmqSocket::ZmqSocket(const std::string& library, void* router) : router_(router) {
  void* const handle = dlopen(library.c_str(), RTLD_NOW | RTLD_NOLOAD);
  const auto find = [&](auto& function, const char* name) {
    void* const address = handle ? dlsym(handle, name) : nullptr;
    if (!address) throw std::runtime_error(library + " does not export " + name);
    function = reinterpret_cast<std::remove_reference_t<decltype(function)>>(address);
  };
  find(setsockopt_, "zmq_setsockopt"), find(send_, "zmq_send");
  find(msg_init_, "zmq_msg_init"), find(msg_init_data_, "zmq_msg_init_data");
  find(msg_recv_, "zmq_msg_recv"), find(msg_send_, "zmq_msg_send");
  find(msg_more_, "zmq_msg_more"), find(msg_close_, "zmq_msg_close");
  find(msg_data_, "zmq_msg_data"), find(msg_size_, "zmq_msg_size");
}

RequestTimes ZmqSocket::run(DataPlane& plane, double until, const std::vector<double>& bounds_s) {
  RequestTimes times{std::vector<int64_t>(bounds_s.size() + 1)};
  const DataPlane::Send reply = [this](const Message& message) { return send(message); };
  for (double now; !plane.has_stopped() && (now = monotonic_s()) < until;) {
    const double due_at = plane.due_at().value_or(until);
    if (due_at <= now) {
      plane.run_due(now, reply);
      times.total_s += monotonic_s() - now;
    } else if (const std::optional<Message> message = receive(std::min(due_at, until) - now)) {
      plane.serve(*message, now = monotonic_s(), reply);
      if (plane.has_stopped()) break;
      const double took_s = monotonic_s() - now;
      times.total_s += took_s;
      ++times.buckets[std::lower_bound(bounds_s.begin(), bounds_s.end(), took_s) - bounds_s.begin()];
    } else if (errno != EAGAIN) {
      break;
    }
  }
  return times;
}

std::optional<Message> ZmqSocket::receive(double timeout_s) {
  const int timeout_ms = std::ceil(1000 * timeout_s);
  setsockopt_(router_, kReceiveTimeout, &timeout_ms, sizeof timeout_ms);
  const auto close = [msg_close = msg_close_](ZmqMessage* part) {
    const int cause = errno;
    msg_close(part), delete part;
    errno = cause;
  };
  Message message;
  for (bool is_first = true, has_more = true; has_more;) {
    auto empty = std::make_unique<ZmqMessage>();
    msg_init_(empty.get());
    const std::shared_ptr<ZmqMessage> part(empty.release(), close);
    if (msg_recv_(part.get(), router_, 0) < 0) {
      if (!is_first && errno == EINTR) continue;  // The other frames have come with the first.
      return std::nullopt;
    }
    has_more = msg_more_(part.get());
    Frame frame{static_cast<char*>(msg_data_(part.get())), msg_size_(part.get()), part};
    if (std::exchange(is_first, false)) {
      message.peer = frame.view();
    } else {
      message.frames.push_back(std::move(frame));
    }
  }
  return message;
}

bool ZmqSocket::send(const Message& message) {
  using Owner = std::shared_ptr<void>;
  const auto release = [](void*, void* owner) { delete static_cast<Owner*>(owner); };
  const auto close = [this](ZmqMessage* part) { msg_close_(part), delete part; };
  // All of the memory is taken first, so that a message never goes in half.
  std::vector<std::unique_ptr<ZmqMessage, decltype(close)>> parts;
  parts.reserve(message.frames.size());
  for (const Frame& frame : message.frames) {
    auto part = std::make_unique<ZmqMessage>();
    auto owner = std::make_unique<Owner>(frame.owner);
    if (msg_init_data_(part.get(), frame.data, frame.size, release, owner.get()) < 0) {
      throw std::bad_alloc();
    }
    owner.release(), parts.emplace_back(part.release(), close);
  }
  const auto is_sent = [](auto send_frame) {
    while (send_frame() < 0) {
      if (errno != EINTR) return false;
    }
    return true;
  };
  const std::string& peer = message.peer;
  return is_sent([&] { return send_(router_, peer.data(), peer.size(), kDontWait | kSendMore); }) &&
         std::all_of(parts.begin(), parts.end(), [&](const auto& part) {
           const int flags = kDontWait | (part == parts.back() ? 0 : kSendMore);
           return is_sent([&] { return msg_send_(part.get(), router_, flags); });
         });
}

}  // namespace fleetps
