#include "harness.h"

int main() {
  std::printf("stress: %d cases\n", stress());
  std::printf("cuda on host: %d cases\n", cuda_on_host());
}
