// Where the linker puts things. Each page of the preload library that a program touches costs it a
// fault, so what every program needs lies together. The library's sections are sorted by name.
#pragma once

/// For a function that programs without RDMA run too.
#define SOFTHCA_EVERYDAY __attribute__((section(".text.startup.everyday")))

/// For a large variable that starts as zero, and of which such programs touch only the start, or
/// nothing. They follow the small ones.
#define SOFTHCA_BULKY_START_USED __attribute__((section(".bss.y")))
#define SOFTHCA_BULKY __attribute__((section(".bss.z")))
