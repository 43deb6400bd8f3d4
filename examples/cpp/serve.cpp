// Runs the graph that save_graph.py saved, on a batch of each size that it has a plan for.
//
//   plait launch -n 2 --no_python ./serve FOLDER

#include <plait/plait.h>

#include <iostream>

using namespace plait;

int main(int count, char** words) {
  return run_rank([&](Worker& worker) {
    if (count != 2) fail("usage: serve FOLDER");
    SavedGraph model(worker, text("{}/rank-{}.safetensors", words[1], worker.rank()));

    for (const std::vector<Meta>& inputs : model.inputs()) {
      const Meta& meta = inputs.at(0);
      std::vector<float> values(meta.shape().product());
      for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i) / 10;
      Tensor batch = from_vector(worker, values, meta.shape());
      if (meta.is_global()) batch = from_whole(batch, meta.layout());

      const std::vector<float> scores = to_vector<float>(model({batch}).at(0));
      if (worker.rank() != 0) continue;
      std::cout << "batch of " << meta.shape()[0] << ":";
      for (float score : scores) std::cout << text(" {}", score);
      std::cout << "\n";
    }
  });
}
