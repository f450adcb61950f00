// A program that has nothing to do with GPUs.
#include "state.h"

int main(void) {
    print_state();
    print_threads();
    return 3;
}
