// Runs an AOTInductor package with libtorch alone, saves its results, and prints its microseconds a call.
//
//   serve model.pt2 inputs.pt results.pt
//
// inputs.pt is a tuple of tensors from torch.save. benchmarks/packaged.py builds this program and runs it.
#include <ATen/cuda/CUDAGraph.h>
#include <c10/core/InferenceMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <algorithm>
#include <chrono>
#include <fstream>
#include <functional>
#include <iostream>
#include <iterator>

std::vector<at::Tensor> read_tensors(const char* path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  const c10::IValue saved = torch::jit::pickle_load({std::istreambuf_iterator<char>(file), {}});
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& element : saved.toTupleRef().elements()) {
    tensors.push_back(element.toTensor());
  }
  return tensors;
}

void write_tensors(const char* path, const std::vector<at::Tensor>& tensors) {
  std::vector<c10::IValue> elements;
  for (const at::Tensor& tensor : tensors) {
    elements.emplace_back(tensor.cpu());
  }
  const std::vector<char> bytes = torch::jit::pickle_save(c10::ivalue::Tuple::create(elements));
  TORCH_CHECK(std::ofstream(path, std::ios::binary).write(bytes.data(), bytes.size()), "cannot write ", path);
}

// The median of several rounds, by the wall clock.
double microseconds(const std::function<void()>& call, bool on_gpu) {
  constexpr int kRounds = 9, kCalls = 10;
  std::vector<double> times;
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    for (int n = 0; n < kCalls; ++n) {
      call();
    }
    if (on_gpu) {
      c10::cuda::device_synchronize();
    }
    times.push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
  }
  std::sort(times.begin(), times.end());
  return times[kRounds / 2] / kCalls;
}

int main(int count, char** arguments) try {
  if (count != 4) {
    std::cerr << "usage: serve model.pt2 inputs.pt results.pt\n";
    return 2;
  }
  c10::InferenceMode inference;
  // Otherwise the loader waits on events between calls, which a CUDA graph cannot capture.
  const bool single_threaded = true;
  torch::inductor::AOTIModelPackageLoader model(arguments[1], "model", single_threaded);
  const bool on_gpu = model.get_metadata().at("AOTI_DEVICE_KEY") == "cuda";
  c10::cuda::OptionalCUDAStreamGuard stream;  // nor can it capture the default stream
  if (on_gpu) {
    stream.reset_stream(c10::cuda::getStreamFromPool());
  }
  std::vector<at::Tensor> inputs = read_tensors(arguments[2]);
  for (at::Tensor& input : inputs) {
    input = input.to(on_gpu ? at::kCUDA : at::kCPU);
  }

  std::vector<at::Tensor> results = model.run(inputs);
  write_tensors(arguments[3], results);
  std::cout << "called " << microseconds([&] { model.run(inputs); }, on_gpu) << std::endl;

  if (on_gpu) {
    at::cuda::CUDAGraph graph;
    graph.capture_begin();
    const std::vector<at::Tensor> replayed = model.run(inputs);
    graph.capture_end();
    std::cout << "replayed " << microseconds([&] { graph.replay(); }, on_gpu) << std::endl;
    results.insert(results.end(), replayed.begin(), replayed.end());
    write_tensors(arguments[3], results);  // the call's, and then the graph's
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
