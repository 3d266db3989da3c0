// A sparse table as a Python class, the same for any kind of rows. `_native.pyi` describes it.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cmath>
#include <optional>
#include <unordered_set>
#include <utility>

#include "binding/arrays.h"
#include "table_parts.h"

namespace fleetps {

// `More` are further arguments of `Rows`, which come first in Python, under `more_names`.
template <class Rows, class... More, class... Names>
void bind_sparse_table(pybind11::module_& m, Names... more_names) {
  namespace py = pybind11;
  using namespace py::literals;
  using Table = SparseTable<Rows>;
  using Floats = Array<float>;
  using Usages = Array<uint32_t>;
  using Released = py::gil_scoped_release;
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

  static constexpr auto checked_parts = [](const py::list& tables, const py::list& counts,
                                           const Ids& ids) {
    require(tables.size() == counts.size(), "not one count for each table");
    TableParts<Rows> parts;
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
  };

  py::class_<Table>(m, "SparseTable")
      .def_static("count_floats", [](const py::list& tables, const py::list& counts,
                                     const Ids& ids) {
        return count_floats(checked_parts(tables, counts, ids));
      })
      .def_static("read_each", [](const py::list& tables, const py::list& counts, const Ids& ids,
                                  int column, bool unknown_as_zeros, const py::object& allocate,
                                  const Threads& threads) {
        check_column(column);
        const TableParts<Rows> parts = checked_parts(tables, counts, ids);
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
        const TableParts<Rows> parts = checked_parts(tables, counts, ids);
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
                       std::shared_ptr<Budget> budget) {
             require(1 <= dim && dim <= kMaxDim, "dim is out of range");
             require(std::isfinite(scale * 8), "the initial values would not be finite");
             require(pushes <= WaitingList::kMaxThreshold && probability > 0 &&
                         max_rows.value_or(0) >= 0,
                     "the admission rule is out of range");
             return std::make_unique<Table>(
                 dim, Initializer{normal, scale, seed},
                 Admission{pushes, probability, max_rows.value_or(kUnbounded)},
                 budget ? budget : std::make_shared<Budget>(), more...);
           }),
           more_names..., "dim"_a, "normal"_a = false, "scale"_a = 0., "seed"_a = 0, py::kw_only(),
           "pushes"_a = 0, "probability"_a = 1., "max_rows"_a = py::none(), "budget"_a = py::none())
      .def("__len__", [](const Table& t) { return t.directory.size(); })
      .def_property_readonly("dim", &Table::dim)
      .def_property_readonly("width", &Table::width)
      .def_property_readonly("end", [](const Table& t) { return t.directory.end(); })
      .def_property_readonly("nbytes", [](const Table& t) { return t.directory.bytes(); })
      .def_property_readonly("evicted", [](const Table& t) { return t.directory.evicted; })
      .def_property_readonly("waiting", [](const Table& t) { return t.directory.waiting().size(); })
      .def_property(
          "step", [](const Table& t) { return t.directory.step; },
          [](Table& t, int64_t step) {
            require(0 <= step && step < INT64_MAX / 2, "the step is out of range");
            t.directory.step = step;
            t.directory.note_new_ages();
          })
      .def_property(
          "keeps_journal", [](const Table& t) { return t.directory.journal.is_on; },
          [](Table& t, bool is_on) { t.directory.journal = {is_on, {}, {}}; })
      .def("take_journal", [](Table& t) {
        const Journal taken = std::exchange(t.directory.journal, {t.directory.journal.is_on, {}, {}});
        const auto as_ids = [](const std::vector<uint64_t>& ids) {
          return Ids(ids.size(), reinterpret_cast<const int64_t*>(ids.data()));
        };
        return std::pair(as_ids(taken.removed), as_ids(taken.refused));
      })
      .def("read_records", [](Table& t, const Ids& ids) {
        Usages records({ids.size(), py::ssize_t{3}});
        const std::vector<uint32_t> numbers =
            t.read_records(bits(ids), ids.size(), reinterpret_cast<Record*>(records.mutable_data()));
        Floats rows({static_cast<int64_t>(numbers.size()), t.width()});
        t.rows().read(numbers, 0, t.width(), rows.mutable_data());
        return std::pair(records, rows);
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
      .def("reserve", [](Table& t, int64_t state_floats) {
        require(0 <= state_floats && state_floats <= kMaxSlots * t.dim(), "too much state");
        Released released;
        t.reserve(state_floats);
      })
      .def("read", [](const Table& t, const Ids& ids, int column, bool unknown_as_zeros) {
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
        return t.directory.erase(bits(ids), ids.size());
      })
      .def("shrink", [](Table& t, int part, int64_t max_age, int64_t min_count) {
        check_part(part);
        Released released;
        return t.directory.shrink(part, max_age, min_count);
      })
      .def("trim", [](Table& t) { t.directory.trim(); }, py::call_guard<Released>())
      .def("reset_state", &Table::reset_state, py::call_guard<Released>())
      .def("scan", [](const Table& t, int64_t first, int64_t last, std::optional<int64_t> steps) {
        const Directory& rows = t.directory;
        const auto numbers = steps ? rows.scan_recent(first, last, *steps) : rows.scan(first, last);
        Ids ids(numbers.size());
        std::transform(numbers.begin(), numbers.end(), ids.mutable_data(),
                       [&](uint32_t number) { return rows.header(number).id; });
        return ids;
      }, "first"_a, "last"_a, "within_steps"_a = py::none())
      .def("dump", [](const Table& t, int64_t first, int64_t last) {
        const std::vector<uint32_t> numbers = t.directory.scan(first, last);
        const int64_t n = numbers.size();
        Ids ids(n);
        Usages usage({n, int64_t{2}});
        Floats rows({n, t.width()});
        {
          Released released;
          t.dump(numbers, reinterpret_cast<uint64_t*>(ids.mutable_data()),
                 reinterpret_cast<Usage*>(usage.mutable_data()), rows.mutable_data());
        }
        return std::tuple(ids, usage, rows);
      })
      .def("load", [](Table& t, const Ids& ids, const Usages& usage, const Floats& rows,
                      uint32_t number, uint32_t total) {
        const Usage* usages = checked_usage(ids, usage, {number, total});
        require(rows.ndim() == 2 && rows.shape(0) == ids.size() && rows.shape(1) >= t.dim() &&
                    rows.shape(1) <= (1 + kMaxSlots) * t.dim(),
                "the values are not one row for each id");
        Released released;
        return t.load(bits(ids), ids.size(), usages, rows.shape(1), rows.data(), {number, total});
      })
      .def("dump_waiting", [](const Table& t, int part) {
        check_part(part);
        std::vector<int64_t> ids;
        std::vector<uint32_t> usage;
        for (const auto& [id, each] : t.directory.waiting().entries(part, t.directory.step)) {
          ids.push_back(id);
          usage.insert(usage.end(), {each.last_step, each.count});
        }
        return std::pair(Ids(ids.size(), ids.data()),
                         Usages({ids.size(), size_t{2}}, usage.data()));
      })
      .def("load_waiting", [](Table& t, const Ids& ids, const Usages& usage, uint32_t number,
                              uint32_t total) {
        const ShardId shard{number, total};
        const Usage* usages = checked_usage(ids, usage, shard);
        Released released;
        for (int64_t i = 0; i < ids.size(); ++i) {
          const uint64_t id = bits(ids)[i];
          if (shard.has(id) && !t.directory.resume_waiting(id, usages[i])) return ids.size() - i;
        }
        return py::ssize_t{0};
      });
}

}  // namespace fleetps
