// Usage: check [KERNELS], which fails unless those are the kernels that the CPU would be given.
#include <string>

#include "checks.h"
#include "dispatch.h"

int main(int argc, char** argv) {
    auto tested = usable_kernels();
#ifdef EMULATED_AVX512
    tested = {&kAvx512Kernels};
#endif
    CHECK(argc < 2 || std::string(argv[1]) == tested[0]->name);
    check_thread_pool();
    for (const Kernels* kernels : tested) {
        generator.seed();  // so that the cases do not depend on which kernels came before
        check_kernels(*kernels);
        check_model(*kernels);
        std::printf("%s: passed\n", kernels->name);
    }
}
