// LU and triangular solves of matrices so small that one thread does a whole one, or a whole right side, with no
// barrier between its steps. Arrays pass through shared memory, so that their loads and stores are coalesced.
#ifndef OFX_PER_THREAD
#define OFX_PER_THREAD
namespace per_thread {

// SIZE elements for each of a block's MATRICES. An odd stride keeps neighbouring threads in different banks.
template <class T, int SIZE, int MATRICES, int THREADS> struct Staged {
  T at[MATRICES][SIZE | 1];

  __device__ void read(const T* from, u32 matrices) {
    const int ALL = (MATRICES * SIZE - 1) / THREADS + 1, ITEMS = (ALL - 1) / ((ALL * sizeof(T) - 1) / 128 + 1) + 1;
#pragma unroll 1
    for (u32 first = threadIdx.x; first < matrices * SIZE; first += ITEMS * THREADS) {
      T values[ITEMS];
#pragma unroll
      for (u32 item = 0; item < ITEMS; item++)
        values[item] = load<1>(from + first + item * THREADS, first + item * THREADS < matrices * SIZE).at[0];
#pragma unroll
      for (u32 item = 0; item < ITEMS; item++)
        if (first + item * THREADS < MATRICES * SIZE) element(first + item * THREADS) = values[item];
    }
  }
  __device__ void write(T* to, u32 matrices) {
#pragma unroll 8
    for (u32 place = threadIdx.x; place < matrices * SIZE; place += THREADS) to[place] = element(place);
  }
  __device__ T& element(u32 place) { return ((T*)at)[SIZE % 2 ? place : place + place / SIZE]; }
};

template <class T> INLINE void swap_if(bool wanted, T& a, T& b) {
  const T first = chosen(wanted, b, a);
  b = chosen(wanted, a, b), a = first;
}

template <class T, int N, int MATRICES> INLINE void lu(const T* a, T* out, i32* pivots, i32* order, u64 count) {
  __shared__ Staged<T, N * N, MATRICES, MATRICES> tiles;
  __shared__ Staged<i32, N, MATRICES, MATRICES> swaps, origins;
  const u64 first = (u64)blockIdx.x * MATRICES;
  const u32 matrices = elimination::at_most(count - first, MATRICES);
  tiles.read(a + first * N * N, matrices);
  __syncthreads();
  if (threadIdx.x < matrices) {
    T* const tile = tiles.at[threadIdx.x];
    i32* const origin = origins.at[threadIdx.x];
    T x[N][N];
    bool has_nan = false;
#pragma unroll
    for (int at = 0; at < N * N; at++) x[at / N][at % N] = tile[at], has_nan |= !(tile[at] == tile[at]);
#pragma unroll
    for (int i = 0; i < N; i++) origin[i] = i;
#pragma unroll
    for (int k = 0; k < N; k++) {
      int pivot = k;
      auto largest = elimination::size_bits(x[k][k]);
#pragma unroll
      for (int i = k + 1; i < N; i++)
        if (const auto size = elimination::size_bits(x[i][k]); size > largest) pivot = i, largest = size;
      swaps.at[threadIdx.x][k] = pivot;
      swap_if(true, origin[k], origin[pivot]);
#pragma unroll
      for (int i = k + 1; i < N; i++) {
#pragma unroll
        for (int j = 0; j < N; j++) swap_if(i == pivot, x[k][j], x[i][j]);
      }
      const T divisor = chosen(x[k][k] == T(0), T(1), x[k][k]);
#pragma unroll
      for (int i = k + 1; i < N; i++) {
        x[i][k] = quotient(x[i][k], divisor);
#pragma unroll
        for (int j = k + 1; j < N; j++) x[i][j] = multiply_add(-x[i][k], x[k][j], x[i][j]);
      }
#pragma unroll
      for (int j = 0; j < N; j++) tile[k * N + j] = chosen(has_nan, not_a_number(T()), x[k][j]);
    }
  }
  __syncthreads();
  tiles.write(out + first * N * N, matrices);
  swaps.write(pivots + first * N, matrices);
  origins.write(order + first * N, matrices);
}

template <class S, class T> INLINE void substitute(const T* a, T* x) {
#pragma unroll
  for (int step = 0; step < S::N; step++) {
    const int k = S::row(step);
    if (!S::UNIT) x[k] = quotient(x[k], a[k * S::N + k]);
#pragma unroll
    for (int later = step + 1; later < S::N; later++) {
      const int i = S::row(later);
      x[i] = multiply_add(-a[S::IS_TRANSPOSED ? k * S::N + i : i * S::N + k], x[k], x[i]);
    }
  }
}

// Solves each of `Systems` in turn, with a thread for each of the WIDTH right sides.
template <class T, int N, int MATRICES, int WIDTH, class... Systems>
INLINE void solve(const T* a, const T* b, T* out, u64 count) {
  __shared__ Staged<T, N * N, MATRICES, MATRICES * WIDTH> tiles;
  __shared__ Staged<T, N * WIDTH, MATRICES, MATRICES * WIDTH> sides;
  const u64 first = (u64)blockIdx.x * MATRICES;
  const u32 matrices = elimination::at_most(count - first, MATRICES), matrix = threadIdx.x / WIDTH;
  sides.read(b + first * N * WIDTH, matrices);
  tiles.read(a + first * N * N, matrices);
  __syncthreads();
  if (matrix < matrices) {
    T* const column = sides.at[matrix] + threadIdx.x % WIDTH;
    T x[N];
#pragma unroll
    for (int i = 0; i < N; i++) x[i] = column[i * WIDTH];
    (substitute<Systems>(tiles.at[matrix], x), ...);
#pragma unroll
    for (int i = 0; i < N; i++) column[i * WIDTH] = x[i];
  }
  __syncthreads();
  sides.write(out + first * N * WIDTH, matrices);
}

}  // namespace per_thread
#endif
