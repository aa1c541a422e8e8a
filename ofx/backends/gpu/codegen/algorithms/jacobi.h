// Eigenvectors and singular vectors of small matrices by two-sided Jacobi rotations, which docs/linear-algebra.md
// describes. Operands are finite, and all is laid out as LAPACK has it. Complex ones are Hermitian.
#ifndef OFX_JACOBI
#define OFX_JACOBI
namespace jacobi {

const int MOST_SWEEPS = 100;

template <class T> struct Limits;
template <> struct Limits<float> {
  static constexpr float EPSILON = 0x1p-23f, SMALLEST = 0x1p-120f, LARGE = 0x1p112f, BOOST = 0x1p64f;
};
template <> struct Limits<double> {
  static constexpr double EPSILON = 0x1p-52, SMALLEST = 0x1p-1016, LARGE = 0x1p1008, BOOST = 0x1p512;
};

// An angle may be a few units in the last place off, if its sine and cosine agree.
INLINE float ratio(float a, float b) { return a * quick_inverse(b); }
INLINE double ratio(double a, double b) { return a / b; }

// With the tangent of half the angle for its cosine, a small rotation is a small correction, and loses few digits.
template <class T> struct alignas(sizeof(T) < 8 ? 8 : 16) Rotation {
  T sine, half;

  __device__ void apply(T& x, T& y) const {
    const T first = multiply_add(-sine, multiply_add(conjugate(half), x, y), x);
    y = multiply_add(conjugate(sine), multiply_add(-half, y, x), y);
    x = first;
  }
  __device__ Rotation conjugated() const { return {conjugate(sine), conjugate(half)}; }
  __device__ bool is_still() const { return sine == T(0); }
};

template <class T> INLINE Rotation<T> rotation(T half) { return {2 * half / fma(half, half, (T)1), half}; }

// The angle whose tangent is y / x, where x is not negative.
template <class T> INLINE Rotation<T> towards(T x, T y) {
  const T larger = fmax(fmax(x, fabs(y)), Limits<T>::SMALLEST);
  x = y == 0 ? 1 : ratio(x, larger), y = ratio(y, larger);
  return rotation(ratio(y, x + sqrt(fma(x, x, y * y))));
}

// The tangent of the smaller angle that makes [[-gap, b], [b, gap]] diagonal.
template <class T> INLINE T tangent(T gap, T b) {
  const T larger = fmax(fmax(fabs(gap), fabs(b)), Limits<T>::SMALLEST);
  const T x = ratio(gap, larger), y = ratio(b, larger);
  return y == 0 ? 0 : ratio(y, x + copysign(sqrt(fma(x, x, y * y)), x));
}

// An element of the diagonal takes hundreds of small changes, so what rounding loses of one is added to the next.
template <class T> INLINE void add(T& sum, T& lost, T change) {
  const T old = sum;
  change += lost;
  sum += change;
  lost = change - (sum - old);
}

// The rotations of its rows and columns that make [[a, b], [c, d]] diagonal, and what they add to a and d.
template <bool SYMMETRIC, class T>
INLINE Pack<T, 2> diagonalize(T a, T& b, T& c, T d, Rotation<T>& left, Rotation<T>& right) {
  // Flipping a row so that both ends of the diagonal have one sign keeps the angles small.
  const T first = SYMMETRIC ? 1 : copysign((T)1, a), second = SYMMETRIC ? 1 : copysign((T)1, d);
  a *= first, b *= first, c *= second, d *= second;
  const T skew = fabs(b - c) / 2;
  T to_a = 0, to_d = 0;
  if (!SYMMETRIC) {
    left = towards(a + d, b - c);
    to_a = -left.sine * fma(left.half, a, c), to_d = left.sine * fma(-left.half, d, b);
    b = fma(-left.sine, fma(left.half, b, d), b);
  }
  // Among equal singular values, large turns for small gains would only stir what is left. So those wait a sweep.
  const T gap = (d - a + (to_d - to_a)) / 2;
  const bool waits = !SYMMETRIC && fabs(b) < skew / 2 && fabs(gap) < skew;
  const T t = waits ? 0 : tangent(gap, b), half = ratio(t, 1 + sqrt(fma(t, t, (T)1)));
  right = rotation(half);
  left = SYMMETRIC ? right : rotation(first * second * ratio(left.half + half, fma(-left.half, half, (T)1)));
  const Pack<T, 2> changes = {{first * fma(-t, b, to_a), second * fma(t, b, to_d)}};
  c = waits ? second * b : 0, b = waits ? first * b : 0;
  return changes;
}

// The same for a Hermitian matrix: the rotation for the size of b, turned by its phase.
template <bool SYMMETRIC, class T>
INLINE Pack<T, 2> diagonalize(T a, Complex<T>& b, Complex<T>& c, T d, Rotation<Complex<T>>& left, Rotation<Complex<T>>& right) {
  const T larger = larger_part(b), x = ratio(b.re, larger), y = ratio(b.im, larger), length = sqrt(fma(x, x, y * y));
  const T size = length * larger, t = tangent((d - a) / 2, size);
  const Complex<T> half = Complex<T>(x, y) * ratio(t, length * (1 + sqrt(fma(t, t, (T)1))));
  left = right = {half * (2 / fma(half.re, half.re, fma(half.im, half.im, (T)1))), half};
  b = c = 0;
  return {{-t * size, t * size}};
}

// The rows meet in PAIRS, as the players of a tournament do. The last stays put, and may be a row of zeros.
template <int PAIRS> INLINE void opponents(int pair, int round, int& p, int& q) {
  const int ROUNDS = 2 * PAIRS - 1;
  p = round + pair - (round + pair < ROUNDS ? 0 : ROUNDS);
  q = pair == 0 ? ROUNDS : round - pair + (round < pair ? ROUNDS : 0);
}

// There are two BASES, or one for a symmetric matrix, or none if its values alone are wanted.
template <class T, int N, int MATRICES, int THREADS, bool SYMMETRIC, int BASES>
INLINE void decompose(const T* input, Real<T>* values, T* left_basis, T* right_basis, i32* status, u64 count) {
  typedef Real<T> R;
  const int PAIRS = (N + 1) / 2, SIDE = 2 * PAIRS, ODD = SIDE + 1, SIDES = SYMMETRIC ? 1 : 2;
  const int CROSSINGS = PAIRS * (PAIRS - 1) / 2 * SIDES;
  // The matrix, and then each basis with its vectors as rows.
  __shared__ T tiles[MATRICES][1 + BASES][SIDE * ODD];
  __shared__ Rotation<T> rotations[MATRICES][PAIRS][SIDES];
  __shared__ R lost[MATRICES][SIDE];
  __shared__ u32 sizes[MATRICES], busy_until[MATRICES], any_busy_until;
  __shared__ u8 order[MATRICES][N];
  const u64 first = (u64)blockIdx.x * MATRICES;
  const u32 matrices = count - first < MATRICES ? count - first : MATRICES;
  // Of a symmetric matrix only the lower triangle is kept.
  const auto kept = [&](u32 m, int i, int j) -> T& { return tiles[m][0][SYMMETRIC && i < j ? j * ODD + i : i * ODD + j]; };
  const auto mirrored = [&](T x, int i, int j) { return chosen(i < j, conjugate(x), x); };
  const auto get = [&](u32 m, int i, int j) { return mirrored(kept(m, i, j), i, j); };
  const auto set = [&](u32 m, int i, int j, T x) { kept(m, i, j) = mirrored(x, i, j); };
  const auto diagonal = [&](u32 m, int i) { return real(kept(m, i, i)); };
  // One step either way leaves room for every sum, and for the digits of small elements.
  const auto scale = [&](u32 m) { return sizes[m] & 2 ? (R)0x1p-16 : sizes[m] ? 1 : Limits<R>::BOOST; };

  if (threadIdx.x < MATRICES) sizes[threadIdx.x] = busy_until[threadIdx.x] = 0;
  if (threadIdx.x == 0) any_busy_until = 0;
  __syncthreads();
  for (u32 at = threadIdx.x; at < matrices * SIDE * SIDE; at += THREADS) {
    const u32 m = at / (SIDE * SIDE), i = at / SIDE % SIDE, j = at % SIDE;
    const T x = load<1>(input + (first + m) * N * N + i * N + j, i < N && j < N && (!SYMMETRIC || j <= i)).at[0];
    tiles[m][0][i * ODD + j] = x;
    for (int basis = 1; basis <= BASES; basis++) tiles[m][basis][i * ODD + j] = T(i == j);
    if (i == 0) lost[m][j] = 0;
    if (larger_part(x) >= 1) atomicOr(sizes + m, larger_part(x) > Limits<R>::LARGE ? 3u : 1u);
  }
  __syncthreads();
  for (u32 at = threadIdx.x; at < matrices * SIDE * SIDE; at += THREADS) {
    T& x = tiles[at / (SIDE * SIDE)][0][at / SIDE % SIDE * ODD + at % SIDE];
    x = x * scale(at / (SIDE * SIDE));
  }
  __syncthreads();

#pragma unroll 1
  for (u32 sweep = 0; sweep == any_busy_until && sweep < MOST_SWEEPS; sweep++) {
    bool has_turned = false;
#pragma unroll 1
    for (int round = 0; round < SIDE - 1; round++) {
      int p, q, r, s;
      if (threadIdx.x < matrices * PAIRS) {
        const u32 m = threadIdx.x / PAIRS, pair = threadIdx.x % PAIRS;
        opponents<PAIRS>(pair, round, p, q);
        R a = diagonal(m, p), d = diagonal(m, q);
        T b = get(m, p, q), c = get(m, q, p);
        const R off = fmax(larger_part(b), larger_part(c));
        Rotation<T> left = {}, right = {};
        // Each is judged beside its own part of the diagonal, so that small values keep their digits too.
        const R negligible = fmax(Limits<R>::EPSILON / 4 * fmin(fabs(a), fabs(d)), Limits<R>::SMALLEST);
        if (busy_until[m] == sweep && off > negligible) {
          has_turned |= off > 4 * negligible;
          const Pack<R, 2> changes = diagonalize<SYMMETRIC>(a, b, c, d, left, right);
          add(a, lost[m][p], changes.at[0]), add(d, lost[m][q], changes.at[1]);
          kept(m, p, p) = a, set(m, p, q, b), set(m, q, p, c), kept(m, q, q) = d;
        }
        rotations[m][pair][SIDES - 1] = right, rotations[m][pair][0] = left;
      }
      __syncthreads();
#pragma unroll
      for (u32 start = 0; start < MATRICES * CROSSINGS; start += THREADS) {
        const u32 at = start + threadIdx.x, m = at / (CROSSINGS ? CROSSINGS : 1);
        if (m >= matrices) break;
        const u32 place = at - m * CROSSINGS, rows = place % PAIRS, columns = (rows + 1 + place / PAIRS) % PAIRS;
        const Rotation<T> left = rotations[m][rows][0], right = rotations[m][columns][SIDES - 1].conjugated();
        if (left.is_still() && right.is_still()) continue;
        opponents<PAIRS>(rows, round, p, q), opponents<PAIRS>(columns, round, r, s);
        T a = get(m, p, r), b = get(m, p, s), c = get(m, q, r), d = get(m, q, s);
        left.apply(a, c), left.apply(b, d), right.apply(a, b), right.apply(c, d);
        set(m, p, r, a), set(m, p, s, b), set(m, q, r, c), set(m, q, s, d);
      }
      for (u32 at = threadIdx.x; BASES && at < matrices * PAIRS * PAIRS; at += THREADS) {
        const u32 m = at / (PAIRS * PAIRS), pair = at / PAIRS % PAIRS;
        opponents<PAIRS>(pair, round, p, q);
#pragma unroll
        for (int basis = 0; basis < BASES; basis++) {
          const Rotation<T> turn = rotations[m][pair][basis];
          if (turn.is_still()) continue;
          T* const x = tiles[m][1 + basis] + at % PAIRS;
          T a = x[p * ODD], b = x[p * ODD + PAIRS], c = x[q * ODD], d = x[q * ODD + PAIRS];
          turn.apply(a, c), turn.apply(b, d);
          x[p * ODD] = a, x[p * ODD + PAIRS] = b, x[q * ODD] = c, x[q * ODD + PAIRS] = d;
        }
      }
      __syncthreads();
    }
    if (has_turned) atomicMax(busy_until + threadIdx.x / PAIRS, sweep + 1), atomicMax(&any_busy_until, sweep + 1);
    __syncthreads();
  }

  const auto key = [&](u32 m, int i) { return SYMMETRIC ? diagonal(m, i) : -fabs(diagonal(m, i)); };
  for (u32 at = threadIdx.x; at < matrices * N; at += THREADS) {
    const u32 m = at / N, i = at % N;
    u32 place = 0;
    for (int j = 0; j < N; j++) place += key(m, j) < key(m, i) || (j < i && !(key(m, j) > key(m, i)));
    order[m][place] = i;
    values[(first + m) * N + place] = (SYMMETRIC ? key(m, i) : -key(m, i)) / scale(m) + 0;
    if (i == 0) status[first + m] = busy_until[m] == MOST_SWEEPS;
  }
  __syncthreads();
  // Read by rows, the operand was the transpose, so its two bases change places.
  for (u32 at = threadIdx.x; BASES && at < matrices * N * N; at += THREADS) {
    const u32 m = at / (N * N), i = order[m][at / N % N], from = i * ODD + at % N;
    left_basis[first * N * N + at] = tiles[m][BASES][from] * (R)(SYMMETRIC || diagonal(m, i) >= 0 ? 1 : -1) + T(0);
    if constexpr (BASES > 1) right_basis[first * N * N + at] = tiles[m][1][from] + T(0);
  }
}

}  // namespace jacobi
#endif
