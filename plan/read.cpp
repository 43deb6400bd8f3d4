#include <map>
#include <mutex>

#include "core/error.h"
#include "core/lasting.h"
#include "core/region.h"
#include "plan/file.h"
#include "plan/stored.h"
#include "plan/validate.h"

namespace plait::plan {
namespace {

/// More than any rank can hold, and small enough that sums of a few cannot overflow.
constexpr int64_t kMostBytes = int64_t{1} << 48;
constexpr int64_t kMostItems = 1 << 26;

/// Reports keep these pointers after the plan has gone. Each different site is kept once.
const Site* lasting_site(const Site& site) {
  static std::mutex mutex;
  static auto& sites = *new std::map<std::tuple<std::string, int, std::string>, Site>;
  const std::lock_guard lock(mutex);
  return &sites.try_emplace({site.file, site.line, site.call}, site).first->second;
}

int64_t within(const char* what, int64_t value, int64_t lowest, int64_t highest) {
  if (value < lowest || value > highest) {
    fail("invalid plan: {} is {}, not from {} to {}", what, value, lowest, highest);
  }
  return value;
}

int below(const char* what, int64_t value, int64_t end) {
  return static_cast<int>(within(what, value, 0, end - 1));
}

template <class Table>
const auto& at(const char* what, const Table& table, uint32_t index) {
  return table[below(what, index, std::ssize(table))];
}

Dims dims_of(const google::protobuf::RepeatedField<int64_t>& field) {
  return Dims(std::span(field.data(), static_cast<size_t>(field.size())));
}

DType dtype_named(std::string_view name) {
  for (DType dtype : kAllDTypes) {
    if (name_of(dtype) == name) return dtype;
  }
  fail("invalid plan: there is no dtype {:?}", name.substr(0, 40));
}

DeviceType device_named(std::string_view name) {
  for (DeviceType device : {DeviceType::kCpu, DeviceType::kCuda}) {
    if (name_of(device) == name) return device;
  }
  fail("invalid plan: there is no device {:?}", name.substr(0, 40));
}

/// No arithmetic on the result's addresses can overflow.
View view_of(DType dtype, const Dims& shape, const Dims& strides) {
  within("a count of strides", strides.size(), shape.size(), shape.size());
  within("a view's size", Meta(shape, dtype).nbytes(), 0, kMostBytes);
  for (int axis = 0; axis < shape.size(); ++axis) {
    const int64_t most = kMostBytes / std::max<int64_t>(shape[axis] - 1, 1);
    within("a stride", strides[axis], -most, most);
  }
  return {nullptr, dtype, shape, strides};
}

class Reader {
 public:
  explicit Reader(const stored::Plan& in) : in_(in) {}

  Plan read() {
    Plan plan{.name = in_.name(), .id = in_.id(), .host = in_.host()};
    plan.world_size = static_cast<int>(within("the world size", in_.world_size(), 1, kMostItems));
    plan.machines = static_cast<int>(within("the machines", in_.machines(), 1, plan.world_size));
    plan.numbers = below("the count of numbers", in_.numbers(), kMostItems);
    rank_ = below("the rank", in_.rank(), plan.world_size);
    read_tables(plan.world_size);
    plan.fragment = fragment();
    for (const stored::Variable& each : in_.variables()) plan.variables.push_back(variable(each));
    for (const stored::Draw& draw : in_.draws()) {
      plan.draws.push_back(
          {below("a generator", draw.generator(), in_.draws_size() + 1), draw.is_global()});
    }
    return plan;
  }

 private:
  const std::string& word(uint32_t index) const { return at("a word", in_.words(), index); }
  const Meta& meta(uint32_t index) const { return at("a meta", metas_, index); }
  int buffer_index(uint32_t index) const { return below("a buffer", index, in_.buffers_size()); }

  template <class Field>
  std::vector<int> buffer_indices(const Field& field) const {
    std::vector<int> indices;
    for (uint32_t index : field) indices.push_back(buffer_index(index));
    return indices;
  }

  void read_tables(int world_size) {
    ops_.resize(in_.words_size());
    for (const stored::Placement& each : in_.placements()) {
      const Dims mesh = dims_of(each.mesh());
      // A meta refuses negative sizes, and a product that overflows.
      within("a mesh's size", Meta(mesh, DType::kUInt8).nbytes(), 1, world_size);
      placements_.emplace_back(device_named(each.device()),
                               std::vector(each.ranks().begin(), each.ranks().end()), mesh);
      below("a placement's rank", placements_.back().highest_rank(), world_size);
    }
    for (const stored::Meta& each : in_.metas()) {
      const Meta& made =
          metas_.emplace_back(dims_of(each.shape()), dtype_named(each.dtype()), layout(each));
      regions_.push_back(region(made, rank_).size);
    }
    for (const stored::View& each : in_.views()) {
      const Meta& whole = meta(each.meta());
      views_.push_back(
          {.view = view_of(whole.dtype(), dims_of(each.shape()), dims_of(each.strides())),
           .meta = whole});
    }
    for (const stored::Site& each : in_.sites()) {
      sites_.push_back(lasting_site(Site{word(each.file()), each.line(), word(each.call())}));
    }
  }

  Layout layout(const stored::Meta& in) const {
    if (!in.has_placement()) return Layout::local(device_named(in.device()));
    std::vector<Sbp> sbps;
    for (int code : in.sbp()) {
      within("an SBP", code, stored::kPartialSum, kMaxDims - 1);
      const Sbp unsplit = code == stored::kBroadcast ? Sbp::broadcast() : Sbp::partial_sum();
      sbps.push_back(code >= 0 ? Sbp::split(code) : unsplit);
    }
    return {at("a placement", placements_, in.placement()), sbps};
  }

  Fragment fragment() {
    Fragment out{.rank = rank_,
                 .digest = in_.digest(),
                 .inputs = buffer_indices(in_.inputs()),
                 .outputs = buffer_indices(in_.outputs()),
                 .update_start = below("the update", in_.update_start(), in_.steps_size() + 1),
                 .chunk_bytes = within("the chunk's size", in_.chunk_bytes(), 0, kMostBytes)};
    out.buffers.reserve(in_.buffers_size());
    for (const stored::Buffer& each : in_.buffers()) read(each, out.buffers.emplace_back());
    out.steps.reserve(in_.steps_size());
    for (const stored::Step& each : in_.steps()) read(each, out.steps.emplace_back());
    for (const stored::Checkpoint& each : in_.checkpoints()) {
      out.checkpoints.push_back({word(each.module()), buffer_indices(each.kept())});
    }
    for (const stored::Turn& each : in_.schedule()) out.schedule.push_back(turn(each));
    for (const stored::Footprint& each : in_.footprints())
      out.footprints.push_back(footprint(each));
    return out;
  }

  void read(const stored::Buffer& in, Buffer& out) const {
    out.role = at("a role", stored::kRoles, in.role());
    out.name = in.name();
    out.module = word(in.module());
    if (in.has_site()) out.site = at("a line", sites_, in.site());
    out.meta = meta(in.meta());
    out.shape = regions_[in.meta()];
    out.nbytes = within("a buffer's size", in.nbytes(), 0, kMostBytes);
    out.is_written = in.is_written();
    out.first = below("a buffer's first step", in.first(), in_.steps_size() + 1);
    out.end = static_cast<int>(within("a buffer's end", in.end(), out.first, in_.steps_size()));
    if (in.has_in_place_of()) out.in_place_of = buffer_index(in.in_place_of());
    out.offset = within("a buffer's offset", in.offset(), 0, kMostBytes);
  }

  std::vector<Operand> operands(
      const google::protobuf::RepeatedPtrField<stored::Operand>& field) const {
    std::vector<Operand> all;
    all.reserve(field.size());
    for (const stored::Operand& in : field) {
      Operand& out = all.emplace_back(at("a view", views_, in.view()));
      if (in.has_buffer()) out.buffer = buffer_index(in.buffer());
      out.offset = within("an operand's offset", in.offset(), 0, kMostBytes);
    }
    return all;
  }

  static Scalar scalar(const stored::Scalar& in) {
    Scalar value = in.integer();
    if (in.has_truth()) value = in.truth();
    if (in.has_floating()) value = in.floating();
    return in.has_slot() ? value.in_slot(below("a slot", in.slot(), INT32_MAX)) : value;
  }

  void read(const stored::Step& in, Step& out) {
    out.kind = at("a kind of step", stored::kKinds, in.kind());
    if (at("an op", ops_, in.op()) == nullptr) ops_[in.op()] = lasting(word(in.op()));
    out.op = ops_[in.op()];
    if (in.has_site()) out.site = at("a line", sites_, in.site());
    out.reads = operands(in.reads());
    out.writes = operands(in.writes());
    within("a count of results", in.writes_size(), 1, kMostItems);
    out.axes = dims_of(in.axes());
    out.ints = dims_of(in.ints());
    out.dtype = dtype_named(word(in.dtype()));
    out.scalars.reserve(in.scalars_size());
    for (const stored::Scalar& each : in.scalars()) out.scalars.push_back(scalar(each));
    for (const stored::Move& move : in.moves()) {
      out.moves.push_back({meta(move.source()), meta(move.target()).layout()});
    }
    out.reduction = at("a reduction", stored::kReductions, in.reduction());
    out.phase = at("a phase", stored::kPhases, in.phase());
    out.micro_batch = below("a micro-batch", in.micro_batch(), kMostItems);
  }

  Turn turn(const stored::Turn& in) const {
    return {in.has_placement() ? at("a placement", placements_, in.placement()) : Placement(),
            below("a micro-batch", in.micro_batch(), kMostItems), in.is_backward(),
            below("a slot of the schedule", in.slot(), kMostItems)};
  }

  Footprint footprint(const stored::Footprint& in) const {
    const auto bytes = [](int64_t count) { return within("a footprint", count, 0, kMostBytes); };
    return {below("a rank", in.rank(), in_.world_size()), bytes(in.chunk()), bytes(in.unreused()),
            bytes(in.variables()), bytes(in.lower_bound())};
  }

  Variable variable(const stored::Variable& in) const {
    Variable out{.name = in.name(),
                 .buffer = buffer_index(in.buffer()),
                 .meta = meta(in.meta()),
                 .offset = within("a variable's offset", in.offset(), 0, kMostBytes)};
    out.strides = view_of(out.meta.dtype(), regions_[in.meta()], dims_of(in.strides())).strides;
    if (in.has_start()) out.start = in.start();
    return out;
  }

  const stored::Plan& in_;
  int rank_ = 0;
  std::vector<const char*> ops_;
  std::vector<Placement> placements_;
  std::vector<Meta> metas_;
  std::vector<Dims> regions_;
  std::vector<Operand> views_;
  std::vector<const Site*> sites_;
};

uint64_t header_word(std::string_view bytes, size_t index) {
  uint64_t word = 0;
  for (size_t i = 0; i < 8; ++i) {
    word |= uint64_t{static_cast<uint8_t>(bytes[stored::kMagic.size() + 8 * index + i])} << 8 * i;
  }
  return word;
}

std::string_view message_in(std::string_view bytes) {
  if (!stored::kMagic.starts_with(bytes.substr(0, stored::kMagic.size()))) {
    fail("it is not a plan of plait, or its start is damaged");
  }
  if (bytes.size() < stored::kHeaderBytes) fail("it is truncated, to {} bytes", bytes.size());
  if (const uint64_t version = header_word(bytes, 0); version > kFormatVersion) {
    fail("it has the newer format version {}, and this plait reads up to {}; upgrade plait",
         version, kFormatVersion);
  }
  const std::string_view message = bytes.substr(stored::kHeaderBytes);
  if (const uint64_t length = header_word(bytes, 1); message.size() < length) {
    fail("it is truncated: {} of its {} bytes are there", message.size(), length);
  }
  if (message.size() > INT32_MAX || !bytes.starts_with(header_for(message))) {
    fail("it is damaged: its checksum does not match");
  }
  return message;
}

}  // namespace

std::string retargeted(std::string_view bytes, DeviceType device) {
  from_bytes(bytes);
  stored::Plan plan;
  plan.ParseFromString(std::string(message_in(bytes)));
  const std::string name(name_of(device));
  for (stored::Placement& placement : *plan.mutable_placements()) placement.set_device(name);
  for (stored::Meta& meta : *plan.mutable_metas()) {
    if (!meta.has_placement()) meta.set_device(name);
  }
  const std::string message = plan.SerializeAsString();
  return header_for(message) + message;
}

Plan from_bytes(std::string_view bytes) {
  try {
    const std::string_view message = message_in(bytes);
    google::protobuf::ArenaOptions options;
    options.max_block_size = 1 << 16;
    google::protobuf::Arena arena(options);
    auto& in = *google::protobuf::Arena::CreateMessage<stored::Plan>(&arena);
    if (!in.ParseFromArray(message.data(), static_cast<int>(message.size()))) {
      fail("it is damaged: its message does not parse");
    }
    Plan plan = Reader(in).read();
    validate_memory(plan.fragment);
    return plan;
  } catch (const Error& error) {
    fail<ValueError>("cannot read the plan: {}", error.what());
  }
}

}  // namespace plait::plan
