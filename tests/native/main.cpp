#include <map>
#include <string>

#include "harness.h"

int main(int count, char** names) {
  const std::map<std::string, int (*)()> suites = {
      {"disk", disk},
      {"stress", stress},
#ifndef WITHOUT_CUDA
      {"cuda_sampler", cuda_sampler},
      {"cuda_worker", cuda_worker},
      {"cuda_tables", cuda_tables},
#endif
  };
  for (const std::string name : std::vector(names + 1, names + count)) {
    std::printf("%s: %d cases\n", name.c_str(), suites.at(name)());
  }
}
