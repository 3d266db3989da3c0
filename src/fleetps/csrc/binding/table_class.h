// A sparse table as a Python class, the same for any kind of rows. `_native.pyi` describes it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <optional>
#include <string>
#include <unordered_set>
#include <utility>

#include "binding/arrays.h"
#include "cpu/narrow_rows.h"
#include "table_parts.h"

namespace fleetps {

inline Ids as_array(const std::vector<uint64_t>& ids) {
  return Ids(ids.size(), reinterpret_cast<const int64_t*>(ids.data()));
}

inline std::pair<Ids, Array<uint32_t>> as_arrays(const WaitingList::Entries& entries) {
  Ids ids(entries.size());
  Array<uint32_t> usage({entries.size(), size_t{2}});
  int64_t* id = ids.mutable_data();
  Usage* each = reinterpret_cast<Usage*>(usage.mutable_data());
  for (const auto& entry : entries) *id++ = entry.first, *each++ = entry.second;
  return {ids, usage};
}

template <class T>
Array<T> first_rows(const Array<T>& array, int64_t count) {
  return array[pybind11::slice(0, count, 1)].template cast<Array<T>>();
}

inline Dtype row_dtype_named(const std::string& name) {
  require(name == "float32" || name == "bfloat16" || name == "float16", "no such row dtype");
  return name == "float32" ? Dtype::float32 : name == "float16" ? Dtype::float16 : Dtype::bfloat16;
}

template <class Table>
TableParts<Table> checked_parts(const pybind11::list& tables, const pybind11::list& counts,
                                const Ids& ids) {
  require(tables.size() == counts.size(), "not one count for each table");
  TableParts<Table> parts;
  std::unordered_set<const Table*> seen;
  int64_t first = 0;
  for (size_t i = 0; i < tables.size(); ++i) {
    const auto n = counts[i].cast<int64_t>();
    require(0 <= n && n <= ids.size() - first, "the counts are not those of the ids");
    parts.push_back({&tables[i].cast<Table&>(), first, n, count_floats(parts)});
    require(seen.insert(parts.back().table).second, "a table occurs twice");
    first += n;
  }
  require(first == ids.size(), "the counts are not those of the ids");
  return parts;
}

// Whether each of `n` rows, which lie `stride` floats apart, has weights that the table can hold.
template <class Table>
bool can_hold(const Table& table, const float* rows, int64_t n, int64_t stride) {
  for (int64_t i = 0; i < n && table.format().is_narrow(); ++i) {
    if (!stays_finite(table.format(), rows + i * stride, table.dim())) return false;
  }
  return true;
}

// `More` are further arguments of the table, which come first in Python, under `more_names`.
template <class Table, class... More, class... Names>
pybind11::class_<Table> bind_sparse_table(pybind11::module_& m, const char* name,
                                          Names... more_names) {
  namespace py = pybind11;
  using namespace py::literals;
  using Floats = Array<float>;
  using Usages = Array<uint32_t>;
  using Released = py::gil_scoped_release;
  static constexpr const char* kTooLarge = "a weight is too large for the table's row dtype";
  static constexpr auto check_column = [](int column) {
    require(0 <= column && column <= kMaxSlots, "no such column");
  };
  static constexpr auto check_part = [](int part) {
    require(0 <= part && part < Directory::kParts, "no such part");
  };
  static constexpr auto checked_usage = [](const Ids& ids, const Usages& usage, ShardId shard) {
    require(usage.size() == 2 * ids.size(), "not one usage for each id");
    require(shard.number < shard.total, "no such shard");
    return reinterpret_cast<const Usage*>(usage.data());
  };
  static constexpr auto checked_snapshot = [](const Table& table) {
    require(table.snapshot(), "the table has no snapshot");
    return table.snapshot();
  };

  return py::class_<Table>(m, name)
      .def_static("count_floats", [](const py::list& tables, const py::list& counts,
                                     const Ids& ids) {
        return count_floats(checked_parts<Table>(tables, counts, ids));
      })
      .def_static("read_each", [](const py::list& tables, const py::list& counts, const Ids& ids,
                                  int column, bool unknown_as_zeros, const py::object& allocate,
                                  const Threads& threads) {
        check_column(column);
        const TableParts<Table> parts = checked_parts<Table>(tables, counts, ids);
        Floats rows = allocate(count_floats(parts));
        require(rows.size() == count_floats(parts), "there is not room for one row for each id");
        float* start = rows.mutable_data();
        {
          Released released;
          read_parts(parts, bits(ids), column, unknown_as_zeros, start, threads);
        }
        return rows;
      })
      .def_static("push_each", [](const py::list& tables, const py::list& counts, const Ids& ids,
                                  const Settings& settings, const Floats& values,
                                  const Threads& threads) {
        const TableParts<Table> parts = checked_parts<Table>(tables, counts, ids);
        require(values.size() == count_floats(parts), "the values are not one row for each id");
        std::vector<std::optional<Pushed>> outcomes;
        {
          Released released;
          outcomes = push_parts(parts, settings, bits(ids), values.data(), threads);
        }
        py::list problems;
        for (size_t i = 0; i < outcomes.size(); ++i) {
          const Pushed pushed = outcomes[i].value_or(Pushed{std::nullopt, -1});
          if (pushed.overflowed || pushed.refused) {
            problems.append(py::make_tuple(i, pushed.overflowed, pushed.refused));
          }
        }
        return problems;
      })
      .def(py::init([](More... more, int64_t dim, bool normal, float scale, uint64_t seed,
                       uint32_t pushes, double probability, std::optional<int64_t> max_rows,
                       std::shared_ptr<Budget> budget, const std::string& row_dtype) {
             require(1 <= dim && dim <= kMaxDim, "dim is out of range");
             const RowFormat format = RowFormat::without_state(dim, row_dtype_named(row_dtype));
             const float largest = scale * 8;
             require(std::isfinite(largest) && stays_finite(format, &largest, 1),
                     "the initial values would not be finite");
             require(pushes <= WaitingList::kMaxThreshold && probability > 0 &&
                         max_rows.value_or(0) >= 0,
                     "the admission rule is out of range");
             return std::make_unique<Table>(
                 format, Initializer{normal, scale, seed},
                 Admission{pushes, probability, max_rows.value_or(kUnbounded)},
                 budget ? budget : std::make_shared<Budget>(), more...);
           }),
           more_names..., "dim"_a, "normal"_a = false, "scale"_a = 0., "seed"_a = 0, py::kw_only(),
           "pushes"_a = 0, "probability"_a = 1., "max_rows"_a = py::none(), "budget"_a = py::none(),
           "row_dtype"_a = "float32")
      .def("__len__", &Table::size)
      .def_property_readonly("dim", &Table::dim)
      .def_property_readonly("width", &Table::width)
      .def_property_readonly("end", &Table::end)
      .def_property_readonly("nbytes", &Table::bytes)
      .def_property_readonly("row_bytes", [](const Table& t) { return t.directory.row_bytes(); })
      .def_property_readonly("ram_bytes", [](const Table& t) { return t.tiers().ram_bytes; })
      .def_property_readonly("disk_bytes", [](const Table& t) { return t.tiers().disk_bytes; })
      .def_property_readonly("disk_rows", [](const Table& t) { return t.tiers().disk_rows; })
      .def_property_readonly("evicted", [](const Table& t) { return t.directory.evicted; })
      .def_property_readonly("waiting", [](const Table& t) { return t.directory.waiting().size(); })
      .def_property(
          "step", [](const Table& t) { return t.directory.step; },
          [](Table& t, int64_t step) {
            require(0 <= step && step < INT64_MAX / 2, "the step is out of range");
            t.set_step(step);
          })
      .def_property(
          "keeps_journal", [](const Table& t) { return t.directory.journal.is_on; },
          [](Table& t, bool is_on) { t.directory.journal = {is_on, {}, {}}; })
      .def("take_journal", [](Table& t) {
        const Journal taken = std::exchange(t.directory.journal, {t.directory.journal.is_on, {}, {}});
        return std::pair(as_array(taken.removed), as_array(taken.refused));
      })
      .def("read_records", [](Table& t, const Ids& ids) {
        Usages records({ids.size(), py::ssize_t{3}});
        Floats rows({ids.size(), t.width()});
        Record* each = reinterpret_cast<Record*>(records.mutable_data());
        float* values = rows.mutable_data();
        int64_t count;
        {
          Released released;
          count = t.read_records(bits(ids), ids.size(), each, values);
        }
        return std::pair(records, first_rows(rows, count));
      })
      .def("write_records", [](Table& t, const Ids& ids, const Usages& given, const Floats& rows) {
        require(given.size() == 3 * ids.size(), "not one record for each id");
        const Record* records = reinterpret_cast<const Record*>(given.data());
        const auto has_row = [](const Record& record) { return record.kind >= Record::kRow; };
        require(rows.size() == std::count_if(records, records + ids.size(), has_row) * t.width(),
                "the values are not one row for each record of a row");
        Released released;
        return t.write_records(bits(ids), ids.size(), records, rows.data());
      })
      .def("bytes_for", [](const Table& t, double rows, double waiting) {
        return t.directory.bytes_for(rows, waiting);
      })
      .def("can_hold", [](const Table& t, const Floats& rows) {
        const int64_t stride = rows.ndim() == 2 ? std::max(rows.shape(1), t.dim()) : t.dim();
        return can_hold(t, rows.data(), rows.size() / stride, stride);
      })
      .def("reserve", [](Table& t, int64_t state_floats) {
        require(0 <= state_floats && state_floats <= kMaxSlots * t.dim(), "too much state");
        Released released;
        t.reserve(state_floats);
      })
      .def("read", [](Table& t, const Ids& ids, int column, bool unknown_as_zeros) {
        check_column(column);
        Floats rows({ids.size(), t.dim()});
        float* start = rows.mutable_data();
        {
          Released released;
          t.read(bits(ids), ids.size(), column, unknown_as_zeros, start);
        }
        return rows;
      }, "ids"_a, "column"_a, "unknown_as_zeros"_a)
      .def("write", [](Table& t, const Ids& ids, int column, const Floats& values) {
        check_column(column);
        const int64_t count = column > 0 && values.size() == ids.size() ? 1 : t.dim();
        require(values.size() == ids.size() * count, "the values are not one row for each id");
        require(column > 0 || can_hold(t, values.data(), ids.size(), count), kTooLarge);
        Released released;
        return t.write(bits(ids), ids.size(), column, count, values.data());
      })
      .def("push", [](Table& t, const Settings& settings, const Ids& ids, const Floats& values) {
        require(values.size() == ids.size() * t.dim(), "the values are not one row for each id");
        Released released;
        const Pushed pushed = t.push(settings, bits(ids), ids.size(), values.data());
        return std::pair(pushed.overflowed, pushed.refused);
      })
      .def("erase", [](Table& t, const Ids& ids) {
        Released released;
        return t.erase(bits(ids), ids.size());
      })
      .def("shrink", [](Table& t, int part, int64_t max_age, int64_t min_count) {
        check_part(part);
        Released released;
        return t.shrink(part, max_age, min_count);
      })
      .def("trim", &Table::trim, py::call_guard<Released>())
      .def("reset_state", &Table::reset_state, py::call_guard<Released>())
      .def("scan", [](Table& t, int64_t first, int64_t last, std::optional<int64_t> steps) {
        return as_array(t.scan(first, last, steps));
      }, "first"_a, "last"_a, "within_steps"_a = py::none())
      .def("dump", [](Table& t, int64_t first, int64_t last) {
        const std::vector<uint64_t> ids = t.scan(first, last, std::nullopt);
        const int64_t n = ids.size();
        std::vector<Record> records(n);
        Usages usage({n, int64_t{2}});
        Floats rows({n, t.width()});
        t.read_records(ids.data(), n, records.data(), rows.mutable_data());
        std::transform(records.begin(), records.end(), reinterpret_cast<Usage*>(usage.mutable_data()),
                       [](const Record& record) { return record.usage; });
        return std::tuple(as_array(ids), usage, rows);
      })
      .def("begin_snapshot", &Table::begin_snapshot)
      .def("end_snapshot", &Table::end_snapshot)
      .def_property_readonly("snapshot_row_bytes", &Table::snapshot_bytes)
      .def_property_readonly("snapshot_waiting_bytes", [](const Table& t) {
        return t.directory.waiting().snapshot_bytes();
      })
      .def("take_rows", [](Table& t, int64_t most) {
        require(0 < most && most < kNoRow, "the number of rows is out of range");
        Ids ids(most);
        Usages usage({most, int64_t{2}});
        Floats rows({most, checked_snapshot(t)->width});
        const RowsOut out{reinterpret_cast<uint64_t*>(ids.mutable_data()),
                          reinterpret_cast<Usage*>(usage.mutable_data()), rows.mutable_data()};
        int64_t n;
        {
          Released released;
          n = t.take_rows(most, out);
        }
        return std::tuple(first_rows(ids, n), first_rows(usage, n), first_rows(rows, n));
      })
      .def("take_waiting", [](Table& t, int part) {
        check_part(part);
        return as_arrays(t.directory.waiting().take_part(part, checked_snapshot(t)->step));
      })
      .def("load", [](Table& t, const Ids& ids, const Usages& usage, const Floats& rows,
                      uint32_t number, uint32_t total) {
        const Usage* usages = checked_usage(ids, usage, {number, total});
        require(rows.ndim() == 2 && rows.shape(0) == ids.size() && rows.shape(1) >= t.dim() &&
                    rows.shape(1) <= (1 + kMaxSlots) * t.dim(),
                "the values are not one row for each id");
        require(can_hold(t, rows.data(), ids.size(), rows.shape(1)), kTooLarge);
        Released released;
        return t.load(bits(ids), ids.size(), usages, rows.shape(1), rows.data(), {number, total});
      })
      .def("dump_waiting", [](const Table& t, int part) {
        check_part(part);
        return as_arrays(t.directory.waiting().entries(part, t.directory.step));
      })
      .def("load_waiting", [](Table& t, const Ids& ids, const Usages& usage, uint32_t number,
                              uint32_t total) {
        const ShardId shard{number, total};
        const Usage* usages = checked_usage(ids, usage, shard);
        Released released;
        return t.load_waiting(bits(ids), ids.size(), usages, shard);
      });
}

}  // namespace fleetps
