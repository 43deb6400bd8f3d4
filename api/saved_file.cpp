#include "api/saved_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <map>
#include <nlohmann/json.hpp>

#include "api/values.h"
#include "checkpoint/checksum.h"
#include "checkpoint/safetensors.h"
#include "control/system.h"
#include "core/error.h"
#include "plan/file.h"

namespace plait {
namespace {

using nlohmann::json;
using Members = std::map<std::string, const json*>;

constexpr int kDictVersion = 1;
constexpr size_t kChunkBytes = 1 << 20;
constexpr const char* kNoPlan =
    "it holds no plan; write it with flow.save(graph.runtime_state_dict(), file)";

class MappedFile {
 public:
  explicit MappedFile(const std::string& path) {
    const Descriptor file(checked(open(path.c_str(), O_RDONLY | O_CLOEXEC), "open it"));
    struct stat facts {};
    checked(fstat(file.get(), &facts), "read it");
    if (!S_ISREG(facts.st_mode)) fail("it is not a file");
    if (facts.st_size == 0) return;
    void* start = mmap(nullptr, facts.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
    checked(start == MAP_FAILED ? -1 : 0, "map it");
    bytes_ = {static_cast<const char*>(start), static_cast<size_t>(facts.st_size)};
  }
  ~MappedFile() { munmap(const_cast<char*>(bytes_.data()), bytes_.size()); }
  MappedFile(const MappedFile&) = delete;
  MappedFile& operator=(const MappedFile&) = delete;

  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

DType dtype_named(const std::string& code) {
  constexpr std::array<std::string_view, kAllDTypes.size()> kCodes{
      "BOOL", "U8", "I8", "I16", "I32", "I64", "F16", "BF16", "F32", "F64"};
  for (size_t i = 0; i < kCodes.size(); ++i) {
    if (kCodes[i] == code) return kAllDTypes[i];
  }
  fail("it has a tensor of dtype {}, which plait lacks", code);
}

/// Those with a string for a key. Any other value than a dict has none.
Members members_of(const json& node) {
  Members members;
  if (!node.is_object() || node.at("kind") != "dict") return members;
  const json& keys = node.at("keys");
  for (size_t i = 0; i < keys.size(); ++i) {
    if (keys.at(i).is_string()) members[keys.at(i)] = &node.at("items").at(i);
  }
  return members;
}

const json& member_or_null(const Members& members, const std::string& key) {
  static const json null;
  const auto found = members.find(key);
  return found == members.end() ? null : *found->second;
}

const json& items_of(const json& node) { return node.is_null() ? node : node.at("items"); }

/// The dict of each plan, that with the weights first.
std::vector<Members> dicts_of_plans(const json& root) {
  const Members top = members_of(root);
  std::vector<Members> dicts;
  if (top.contains("exe_plan")) {
    dicts.push_back(top);
    for (const json& other : items_of(member_or_null(top, "other_shapes"))) {
      dicts.push_back(members_of(other));
    }
  } else if (!top.empty()) {
    for (const json& each : root.at("items")) dicts.push_back(members_of(each));
  }
  const auto has_plan = [](const Members& dict) { return dict.contains("exe_plan"); };
  if (dicts.empty() || !std::ranges::all_of(dicts, has_plan)) fail(kNoPlan);
  return dicts;
}

plan::Number number_in(const json& node) {
  if (node.is_boolean()) return node.get<bool>();
  if (node.is_number_integer()) return node.get<int64_t>();
  if (node.is_number()) return node.get<double>();
  if (!node.is_object() || node.at("kind") != "float") return {};
  return std::strtod(node.at("text").get<std::string>().c_str(), nullptr);
}

/// The numbers in each dict of a list, and those in its tuples.
std::vector<TrainingState::Numbers> numbers_in(const json& dicts) {
  std::vector<TrainingState::Numbers> all;
  for (const json& dict : items_of(dicts)) {
    TrainingState::Numbers& numbers = all.emplace_back();
    for (const auto& [key, node] : members_of(dict)) {
      if (const plan::Number number = number_in(*node)) numbers[{key, -1}] = *number;
      if (!node->contains("items")) continue;
      for (int item = 0; const json& each : items_of(*node)) {
        if (const plan::Number number = number_in(each)) numbers[{key, item}] = *number;
        ++item;
      }
    }
  }
  return all;
}

/// As plait/nn/graph/_io/training.py writes it.
TrainingState read_training(const Members& saved) {
  TrainingState state{.has_updated = member_or_null(saved, "has_updated").get<bool>()};
  for (const json& groups : items_of(member_or_null(saved, "settings"))) {
    const json& counts = items_of(member_or_null(saved, "counts")).at(state.optimizers.size());
    state.optimizers.push_back({numbers_in(groups), numbers_in(counts)});
  }
  for (const json& node : items_of(member_or_null(saved, "schedulers"))) {
    const Members scheduler = members_of(node);
    const auto number = member_or_null(scheduler, "optimizer").get<size_t>();
    if (number >= state.optimizers.size()) fail("it is damaged: a scheduler has no optimizer");
    TrainingState::Optimizer& optimizer = state.optimizers[number];
    optimizer.scheduler = items_of(member_or_null(scheduler, "kinds")).at(0);
    for (int group = 0; group < std::ssize(optimizer.settings); ++group)
      optimizer.groups_without_rate.insert(group);
  }
  const Members scaler = members_of(member_or_null(saved, "scaler"));
  const auto setting = [&](const char* name, Scalar absent) {
    return number_in(member_or_null(scaler, name)).value_or(absent);
  };
  const double growth = setting("_growth_factor", 1).as_double();
  state.scaler = {setting("_scale", 1).as_double(), growth,
                  setting("_backoff_factor", 1 / growth).as_double(),
                  setting("_growth_interval", 1).as_int(), setting("_good_steps", 0).as_int()};
  if (!setting("_enabled", true).as_bool()) state.scaler = {};
  return state;
}

class Reader {
 public:
  Reader(Worker& worker, std::string_view file)
      : worker_(worker), file_(file), header_(checkpoint::read_header(file)) {
    for (const checkpoint::Entry& entry : header_.entries) entries_[entry.name] = &entry;
  }

  SavedFile read() const {
    const std::string structure = metadata("plait.structure"), sum = metadata("plait.checksum");
    const bool has_chunks = !metadata("plait.header_checksum").empty();
    if (structure.empty() || (sum.empty() && !has_chunks)) fail(kNoPlan);
    if (metadata("plait.version") != "1") fail("it has a newer format; upgrade plait");
    if (has_chunks ? !chunks_match(structure) : sum != checksum_with(structure)) {
      fail("it is damaged: its checksum does not match");
    }
    const json root = json::parse(structure);
    const std::vector<Members> dicts = dicts_of_plans(root);
    const Members training = members_of(member_or_null(dicts[0], "training"));
    SavedFile saved{.training = training.empty() ? TrainingState() : read_training(training)};
    for (const Members& dict : dicts) {
      saved.plans.push_back(read_plan(dict));
      // Ranks must not go on from saves of different steps.
      saved.plans.back().sources.stamp = member_or_null(training, "calls").dump();
    }
    return saved;
  }

 private:
  std::string metadata(std::string_view key) const {
    for (const auto& [name, value] : header_.metadata) {
      if (name == key) return value;
    }
    return "";
  }

  std::string_view bytes_of(const checkpoint::Entry& entry) const {
    return file_.substr(header_.data_start + entry.begin, entry.end - entry.begin);
  }

  /// As plait/safetensors/_checksums.py computes them.
  bool chunks_match(const std::string& structure) const {
    std::string sums;
    json types = json::array();
    for (const auto& [name, entry] : entries_) {
      types.push_back(json::array({name, entry->type.code, entry->type.shape}));
      const std::string_view bytes = bytes_of(*entry);
      for (size_t start = 0; start < bytes.size(); start += kChunkBytes) {
        sums += checkpoint::checksum(bytes.substr(start, kChunkBytes));
      }
    }
    const json facts =
        json::array({metadata("format"), metadata("plait.version"), structure, sums, types});
    return sums == metadata("plait.data_checksums") &&
           checkpoint::checksum(facts.dump(-1, ' ', true)) == metadata("plait.header_checksum");
  }

  /// The one checksum that a plan's file has if it has none for its chunks.
  std::string checksum_with(const std::string& structure) const {
    json sums = json::array();
    for (const auto& [name, entry] : entries_) {
      sums.push_back(json::array({name, checkpoint::checksum(bytes_of(*entry))}));
    }
    return checkpoint::checksum(json::array({structure, sums}).dump(-1, ' ', true));
  }

  const checkpoint::Entry& entry_of(const json& node) const {
    const auto found = entries_.find(node.at("name"));
    if (found == entries_.end()) fail("it is damaged: it lacks a tensor that it names");
    return *found->second;
  }

  Tensor tensor_of(const json& node) const {
    const checkpoint::Entry& entry = entry_of(node);
    Dims shape;
    for (uint64_t size : entry.type.shape) shape.push_back(static_cast<int64_t>(size));
    return from_bytes(worker_, std::as_bytes(std::span(bytes_of(entry))),
                      dtype_named(entry.type.code), shape);
  }

  SavedPlan read_plan(const Members& dict) const {
    if (member_or_null(dict, "format_version") != kDictVersion) {
      fail("it has a newer format; upgrade plait");
    }
    SavedPlan saved{plan::from_bytes(bytes_of(entry_of(*dict.at("exe_plan"))))};
    for (const char* key : {"states", "constants"}) {
      for (const auto& [name, node] : members_of(member_or_null(dict, key))) {
        saved.sources.values[name] = tensor_of(*node);
      }
    }
    for (const json& state : items_of(member_or_null(dict, "generators"))) {
      saved.sources.generators.emplace_back().set_state(items_of(state).get<Generator::State>());
    }
    return saved;
  }

  Worker& worker_;
  std::string_view file_;
  checkpoint::Header header_;
  std::map<std::string, const checkpoint::Entry*> entries_;
};

}  // namespace

SavedFile read_saved_file(Worker& worker, const std::string& file) {
  try {
    const MappedFile mapped(file);
    return Reader(worker, mapped.bytes()).read();
  } catch (const json::exception& error) {
    fail<ValueError>("its structure is malformed: {}", error.what());
  } catch (const Error& error) {
    throw ValueError(error.what());
  }
}

}  // namespace plait
