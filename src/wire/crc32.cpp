// libdeflate computes it. Before its release 1.20 it multiplies 128 bits at a time, so where the
// processor can take 256, long inputs are first folded into a short one with the same CRC.
#include "wire/crc32.hpp"

#include <libdeflate.h>

#include <atomic>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace softhca::wire::crc32 {
namespace {

std::uint32_t extend_by_library(std::uint32_t crc, ByteView bytes) {
  // A null pointer would start afresh.
  return bytes.empty() ? crc : libdeflate_crc32(crc, bytes.data(), bytes.size());
}

#ifdef __x86_64__

constexpr std::size_t vector_size = sizeof(__m256i);
constexpr std::size_t vectors_per_stripe = 4;
constexpr std::size_t stripe_size = vectors_per_stripe * vector_size;
constexpr std::size_t least_to_fold = 4 * stripe_size;

constexpr std::uint32_t power_of_x(std::size_t exponent) {
  std::uint32_t power = unit;
  while (exponent-- != 0) power = times_x(power);
  return power;
}

[[gnu::target("xsave"), gnu::noinline]] bool ask_whether_it_folds() {
  constexpr unsigned saves_wide_registers = 0b110;
  unsigned a = 0, b = 0, c = 0, d = 0;
  return __get_cpuid(1, &a, &b, &c, &d) != 0 && (c & bit_OSXSAVE) != 0 &&
         (_xgetbv(0) & saves_wide_registers) == saves_wide_registers &&
         __get_cpuid_count(7, 0, &a, &b, &c, &d) != 0 && (b & bit_AVX2) != 0 &&
         (c & bit_VPCLMULQDQ) != 0;
}

/// __builtin_cpu_supports would ask at the start of every program, which is slow in a guest.
bool processor_folds() {
  enum class Known : std::uint8_t { nothing, no, yes };
  static constinit std::atomic<Known> known{Known::nothing};
  if (known.load(std::memory_order_relaxed) == Known::nothing) {
    known.store(ask_whether_it_folds() ? Known::yes : Known::no, std::memory_order_relaxed);
  }
  return known.load(std::memory_order_relaxed) == Known::yes;
}

// NOLINTBEGIN(portability-simd-intrinsics,modernize-avoid-c-arrays)
/// Each stripe is multiplied on by its own length, and added to the next.
[[gnu::target("avx2,vpclmulqdq"), gnu::noinline]] std::uint32_t extend_by_folding(std::uint32_t crc,
                                                                                  ByteView bytes) {
  // For the halves of 128 bits, which lie 64 apart. A reflected product is one bit short.
  constexpr std::uint32_t for_first_half = power_of_x(8 * stripe_size + 31);
  constexpr std::uint32_t for_second_half = power_of_x(8 * stripe_size - 33);
  const __m256i factors =
      _mm256_setr_epi64x(for_first_half, for_second_half, for_first_half, for_second_half);
  const auto* vectors = reinterpret_cast<const __m256i_u*>(bytes.data());
  __m256i sums[vectors_per_stripe];
#pragma GCC unroll 4
  for (__m256i& sum : sums) sum = _mm256_loadu_si256(vectors++);
  sums[0] ^= _mm256_setr_epi64x(~crc, 0, 0, 0);
  for (std::size_t left = bytes.size() / stripe_size - 1; left != 0; --left) {
#pragma GCC unroll 4
    for (__m256i& sum : sums) {
      sum = _mm256_clmulepi64_epi128(sum, factors, 0x00) ^
            _mm256_clmulepi64_epi128(sum, factors, 0x11) ^ _mm256_loadu_si256(vectors++);
    }
  }
  const __m256i folded[]{sums[0], sums[1], sums[2], sums[3]};
  crc = extend_by_library(UINT32_MAX, {reinterpret_cast<const std::byte*>(folded), stripe_size});
  return extend_by_library(crc, bytes.last(bytes.size() % stripe_size));
}
// NOLINTEND(portability-simd-intrinsics,modernize-avoid-c-arrays)

#endif

}  // namespace

std::uint32_t extend(std::uint32_t crc, ByteView bytes) {
#ifdef __x86_64__
  if (bytes.size() >= least_to_fold && processor_folds()) return extend_by_folding(crc, bytes);
#endif
  return extend_by_library(crc, bytes);
}

}  // namespace softhca::wire::crc32
