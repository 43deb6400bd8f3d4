#include "api/saved_graph.h"

#include "api/saved_file.h"
#include "core/error.h"

namespace plait {
namespace {

void check_needs_no_numbers(const SavedPlan& saved) {
  if (saved.plan.numbers == 0) return;
  fail<ValueError>(
      "it is a training graph, whose learning rates and step counts only Python works out; load it "
      "with nn.Graph, or save a graph that has no optimizer");
}

std::string listed(const std::vector<Meta>& metas) {
  std::string list;
  for (const Meta& meta : metas) list += text("{}{}", list.empty() ? "" : "; ", meta);
  return list.empty() ? "no inputs" : list;
}

}  // namespace

SavedGraph::SavedGraph(Worker& worker, const std::string& file) {
  try {
    std::vector<SavedPlan> plans = read_saved_plans(worker, file);
    std::ranges::for_each(plans, check_needs_no_numbers);
    const auto chunk = std::make_shared<graph::Chunk>();
    graph::TensorsByName earlier;
    for (auto& [plan, sources] : plans) {
      for (const auto& [name, tensor] : earlier) {
        if (!sources.values.contains(name)) sources.held[name] = tensor;
      }
      graph::BoundPlan bound = graph::load(worker, std::move(plan), sources);
      for (size_t i = 0; i < bound.variables.size(); ++i) {
        if (bound.variables[i]) earlier.emplace(bound.plan->variables[i].name, bound.variables[i]);
      }
      executors_.push_back(std::make_unique<graph::Executor>(worker, std::move(bound), chunk));
    }
  } catch (const ValueError& error) {
    fail<ValueError>("{}: {}", file, error.what());
  }
}

std::vector<std::vector<Meta>> SavedGraph::inputs() const {
  std::vector<std::vector<Meta>> all;
  for (const auto& executor : executors_) {
    std::vector<Meta>& metas = all.emplace_back();
    const plan::Fragment& fragment = executor->fragment();
    for (int buffer : fragment.inputs) metas.push_back(fragment.buffers[buffer].meta);
  }
  return all;
}

std::vector<Tensor> SavedGraph::operator()(const std::vector<Tensor>& tensors) {
  const auto fits = [&](const auto& executor) { return executor->accepts(tensors); };
  const auto fitting = std::ranges::count_if(executors_, fits);
  if (fitting == 1) return (*std::ranges::find_if(executors_, fits))->run(tensors);

  std::vector<Meta> given;
  given.reserve(tensors.size());
  for (const Tensor& tensor : tensors) given.push_back(tensor.meta());
  if (fitting > 1) {
    fail<ValueError>(
        "the saved graph has {} plans for {}, which differ in arguments that are not tensors or in "
        "the modules' modes; save a graph with one of them",
        fitting, listed(given));
  }
  std::string known;
  for (const std::vector<Meta>& metas : inputs()) known += "\n  " + listed(metas);
  fail<ValueError>("the saved graph has no plan for {}. It has one for each of:{}", listed(given),
                   known);
}

}  // namespace plait
