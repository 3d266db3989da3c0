// The server's data plane. `fleetps.server.data_plane` keeps alive all that it lends.
#include "dataplane/data_plane.h"

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <exception>
#include <string>
#include <tuple>
#include <vector>

#include "binding/arrays.h"
#include "dataplane/zmq_socket.h"

namespace py = pybind11;
using namespace py::literals;

namespace fleetps {
namespace {

Message copy_message(const std::string& peer, const py::list& frames) {
  Message message{peer, {}};
  for (const py::handle frame : frames) {
    const py::buffer_info bytes = py::reinterpret_borrow<py::buffer>(frame).request();
    require(bytes.ndim == 1 && bytes.strides[0] == 1, "a frame is not plain bytes");
    message.frames.push_back(Frame::copy_of({static_cast<char*>(bytes.ptr), size_t(bytes.size)}));
  }
  return message;
}

// The peer, and views of the frames.
py::tuple view_message(const Message& message) {
  py::list frames;
  for (const Frame& frame : message.frames) {
    const py::capsule owner(new Frame(frame), [](void* held) { delete static_cast<Frame*>(held); });
    const Array<uint8_t> bytes(frame.size, reinterpret_cast<uint8_t*>(frame.data), owner);
    frames.append(py::memoryview(bytes));
  }
  return py::make_tuple(py::bytes(message.peer), frames);
}

DataPlane::Send sender(const py::function& send) {
  return [&send](const Message& message) { return send(*view_message(message)).cast<bool>(); };
}

py::tuple describe_step(const AppliedStep& step) {
  py::list problems;
  for (const Problem& each : step.problems) {
    problems.append(py::make_tuple(each.key, each.overflowed, each.refused));
  }
  py::object raise = py::none();
  if (step.error) raise = py::cpp_function([error = step.error] { std::rethrow_exception(error); });
  return py::make_tuple(step.seq, step.updates, step.optimizer, step.global_step, step.staleness,
                        step.is_rounded, problems, raise);
}

void bind_bypass(py::module_& m) {
  using Request = std::tuple<int64_t, bool, std::string_view>;
  py::class_<ReadBypass>(m, "ReadBypass")
      .def(py::init<bool, double>())
      .def_property_readonly("due_at", &ReadBypass::due_at)
      .def("take_due", &ReadBypass::take_due)
      .def("is_delaying", &ReadBypass::is_delaying)
      .def("delays", [](ReadBypass& bypass, int64_t worker, int64_t queued, const Request& first,
                        const Request& last, double now) {
        const auto unpack = [](auto... fields) { return ReadBypass::Request{fields...}; };
        return bypass.delays(worker, queued, std::apply(unpack, first), std::apply(unpack, last), now);
      });
}

void bind_lent_session(py::module_& m) {
  py::class_<LentSession>(m, "LentSession")
      .def_readonly("received", &LentSession::received)
      .def_readonly("acked", &LentSession::acked)
      .def_readonly("written", &LentSession::written)
      .def_readonly("last_change", &LentSession::last_change)
      .def_readonly("requested_at", &LentSession::requested_at)
      .def_readonly("clock", &LentSession::clock)
      .def_readonly("staleness", &LentSession::staleness)
      .def_readonly("is_unreachable", &LentSession::is_unreachable)
      .def_property_readonly("stats", [](const LentSession& s) { return py::bytes(s.stats); })
      .def_property_readonly("skipped", [](const LentSession& s) { return py::bytes(s.skipped); })
      .def_property_readonly("position", [](const LentSession& s) {
        return s.position ? py::object(py::bytes(*s.position)) : py::none();
      })
      .def("unacknowledged", [](const LentSession& session) {
        py::list steps;
        for (const AppliedStep& step : session.unacknowledged) steps.append(describe_step(step));
        return steps;
      })
      .def("queue", [](const LentSession& session) {
        py::list messages;
        for (const auto& exchange : session.queue) messages.append(view_message(exchange->message));
        return messages;
      });
}

void bind_lent_shard(py::module_& m) {
  py::class_<LentShard>(m, "LentShard")
      .def_readonly("updates", &LentShard::updates)
      .def("add_sparse", [](LentShard& shard, const py::dict& tables) {
        for (const auto& [key, table] : tables) {
          const bool is_tiered = py::isinstance<TieredTable>(table);
          shard.sparse[shard.sparse_keys.emplace_back(key.cast<std::string>())] = {
              is_tiered ? nullptr : table.cast<SparseTable<RowStore>*>(),
              is_tiered ? table.cast<TieredTable*>() : nullptr};
        }
      })
      .def("add_dense", [](LentShard& shard, const std::string& key, Array<float> columns,
                           const Ids& bounds, Ids steps, const std::string& moved, int64_t in_use) {
        require(columns.ndim() == 2 && columns.shape(0) > kMaxSlots, "too few state columns");
        const int64_t count = moved.size(), size = columns.shape(1), *edge = bounds.data();
        require(steps.size() == count && bounds.size() == count + 1 && edge[0] >= 0 &&
                    edge[count] <= size && std::is_sorted(edge, edge + count + 1),
                "the parameters do not lie in the table");
        shard.dense[key] = {columns.mutable_data(), size, edge, steps.mutable_data(), moved, in_use};
      }, "key"_a, "columns"_a.noconvert(), "bounds"_a.noconvert(), "steps"_a.noconvert(), "moved"_a,
         "in_use"_a)
      .def("add_policy", [](LentShard& shard, const std::string& key, double global_step,
                            int64_t floor, const std::map<int64_t, double>& expected) {
        shard.policies[key] = {global_step, floor, expected};
      })
      .def("add_session", [](LentShard& shard, int64_t worker, const std::string& incarnation,
                             const std::string& peer, int64_t received, int64_t acked,
                             int64_t written, int64_t last_change) {
        LentSession& session = shard.sessions[worker];
        session.incarnation = incarnation, session.peer = peer, session.received = received;
        session.acked = acked, session.written = written, session.last_change = last_change;
      })
      .def("dense", [](const LentShard& shard, const std::string& key) {
        const LentDense& table = shard.dense.at(key);
        return py::make_tuple(py::bytes(table.moved), table.columns_in_use);
      })
      .def("policy", [](const LentShard& shard, const std::string& key) {
        const LentPolicy& policy = shard.policies.at(key);
        return py::make_tuple(policy.global_step, policy.expected_staleness);
      })
      .def("used_sessions", [](py::handle self) {
        py::dict used;
        for (auto& [worker, session] : self.cast<LentShard&>().sessions) {
          if (!session.requested_at && !session.clock && session.queue.empty()) continue;
          used[py::int_(worker)] = py::cast(&session, py::return_value_policy::reference_internal, self);
        }
        return used;
      });
}

}  // namespace

void bind_data_plane(py::module_& m) {
  bind_bypass(m), bind_lent_session(m), bind_lent_shard(m);
  py::class_<DataPlane>(m, "DataPlane")
      .def(py::init<int64_t, const Threads&>(), py::keep_alive<1, 3>())
      .def("add_shard", [](DataPlane& plane, int64_t number, ReadBypass& bypass, int64_t updates,
                           int64_t edits, int64_t loads, const std::string& loaded) {
        LentShard& shard = plane.shards[number];
        shard.bypass = &bypass, shard.updates = updates, shard.edits = edits;
        shard.loads = loads, shard.loaded = loaded;
        return &shard;
      }, py::return_value_policy::reference_internal)
      .def("add_block", [](DataPlane& plane, const std::string& address, Array<uint8_t> block) {
        plane.blocks[address] = {reinterpret_cast<char*>(block.mutable_data()), size_t(block.size())};
      }, "address"_a, "block"_a.noconvert(), py::keep_alive<1, 3>())
      .def("adopt", [](DataPlane& plane, const std::string& peer, const py::list& frames) {
        return plane.adopt(copy_message(peer, frames));
      })
      .def("serve", [](DataPlane& plane, const std::string& peer, const py::list& frames, double now,
                       const py::function& send) {
        require(!plane.has_stopped(), "the data plane has stopped");
        plane.serve(copy_message(peer, frames), now, sender(send));
      })
      .def("run_due", [](DataPlane& plane, double now, const py::function& send) {
        plane.run_due(now, sender(send));
      })
      .def_readonly("admitted", &DataPlane::admitted)
      .def_property_readonly("has_stopped", &DataPlane::has_stopped)
      .def_property_readonly("unanswered", [](const DataPlane& plane) {
        return plane.unanswered ? py::object(view_message(*plane.unanswered)) : py::none();
      });
  py::class_<ZmqSocket>(m, "ZmqSocket")
      .def(py::init([](const std::string& library, uintptr_t router) {
        return ZmqSocket(library, reinterpret_cast<void*>(router));
      }))
      .def("run", [](ZmqSocket& socket, DataPlane& plane, double until,
                     const std::vector<double>& bounds_s) {
        RequestTimes times;
        std::exception_ptr error;
        // At exit, Python ends a daemon thread that asks for the GIL. A destructor that asks, as
        // `gil_scoped_release` has, would abort the process then.
        PyThreadState* const thread = PyEval_SaveThread();
        try {
          times = socket.run(plane, until, bounds_s);
        } catch (const std::exception&) {
          error = std::current_exception();
        }
        PyEval_RestoreThread(thread);
        if (error) std::rethrow_exception(error);
        return std::pair(times.buckets, times.total_s);
      });
}

}  // namespace fleetps
