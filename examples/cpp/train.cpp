// Goes on with a training step that Python has saved as FOLDER/rank-R.safetensors, on one batch.
//
//   plait launch -n 2 --no_python ./train FOLDER STEPS [RATE...]
//
// The first steps take the learning rates that are given, and the rest keep the last of them.

#include <plait/plait.h>

#include <iostream>

using namespace plait;

int main(int count, char** words) {
  return run_rank([&](Worker& worker) {
    if (count < 3) fail("usage: train FOLDER STEPS [RATE...]");
    SavedGraph step(worker, text("{}/rank-{}.safetensors", words[1], worker.rank()));

    const Meta meta = step.inputs().at(0).at(0);
    std::vector<float> values(meta.shape().product());
    for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i) / 10;
    Tensor batch = from_vector(worker, values, meta.shape());
    if (meta.is_global()) batch = from_whole(batch, meta.layout());

    const auto show = [&](const std::string& title, const Tensor& tensor) {
      std::string line = title + ":";
      for (float value : to_vector<float>(tensor)) line += text(" {}", value);
      if (worker.rank() == 0) std::cout << line << "\n";
    };
    for (int number = 0; number < std::stoi(words[2]); ++number) {
      if (3 + number < count) step.set_learning_rate(std::stod(words[3 + number]));
      for (const Tensor& loss : step({batch})) show(text("loss {}", number), loss);
    }
    for (const auto& [name, tensor] : step.variables()) show(name, tensor);
    if (worker.rank() == 0) std::cout << text("loss scale: {}\n", step.loss_scale());
  });
}
