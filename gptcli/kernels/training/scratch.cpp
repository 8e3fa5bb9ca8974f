// Each thread's scratch memory. It is not in simd/, which must keep off the standard library's templates.
#include "../buffer.h"
#include "operations.h"

float* gptcli::training::thread_scratch() {
    thread_local Buffer<float> scratch;
    return scratch.room(kScratchFloats);
}
