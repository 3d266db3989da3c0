#include <string>

#include "harness.h"

int main(int count, char** names) {
  for (const std::string name : std::vector(names + 1, names + count)) {
    std::printf("%s: %d cases\n", name.c_str(), name == "stress" ? stress() : cuda_on_host());
  }
}
