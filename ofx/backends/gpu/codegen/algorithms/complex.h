// Complex numbers, with the few functions that let the small factorisations serve them as they serve real ones.
#ifndef OFX_COMPLEX
#define OFX_COMPLEX
template <class T> struct alignas(2 * sizeof(T)) Complex {
  T re, im;

  Complex() = default;
  __device__ Complex(T re, T im = 0) : re(re), im(im) {}
  friend __device__ Complex operator-(Complex a) { return {-a.re, -a.im}; }
  friend __device__ Complex operator+(Complex a, Complex b) { return {a.re + b.re, a.im + b.im}; }
  friend __device__ Complex operator*(Complex a, T b) { return {a.re * b, a.im * b}; }
  friend __device__ bool operator==(Complex a, Complex b) { return a.re == b.re && a.im == b.im; }
};

template <class T> INLINE T real(T x) { return x; }
template <class T> INLINE T real(Complex<T> x) { return x.re; }
template <class T> using Real = decltype(real(T()));

template <class T> INLINE T conjugate(T x) { return x; }
template <class T> INLINE Complex<T> conjugate(Complex<T> x) { return {x.re, -x.im}; }

// The size that LAPACK chooses a pivot by, and another that cannot overflow.
template <class T> INLINE T sum_of_parts(T x) { return fabs(x); }
template <class T> INLINE T sum_of_parts(Complex<T> x) { return fabs(x.re) + fabs(x.im); }
template <class T> INLINE T larger_part(T x) { return fabs(x); }
template <class T> INLINE T larger_part(Complex<T> x) { return fmax(fabs(x.re), fabs(x.im)); }

template <class T> INLINE T multiply_add(T a, T b, T c) { return fma(a, b, c); }
template <class T> INLINE Complex<T> multiply_add(Complex<T> a, Complex<T> b, Complex<T> c) {
  return {fma(a.re, b.re, fma(-a.im, b.im, c.re)), fma(a.re, b.im, fma(a.im, b.re, c.im))};
}

INLINE float quotient(float a, float b) { return divide<1>({{a}}, {{b}}).at[0]; }
INLINE double quotient(double a, double b) { return a / b; }
template <class T> INLINE Complex<T> quotient(Complex<T> a, T b) { return {quotient(a.re, b), quotient(a.im, b)}; }
// Smith's method, in which no square can overflow.
template <class T> INLINE Complex<T> quotient(Complex<T> a, Complex<T> b) {
  const bool is_flat = fabs(b.re) >= fabs(b.im);
  const T larger = is_flat ? b.re : b.im, smaller = is_flat ? b.im : b.re, ratio = smaller / larger;
  const T x = is_flat ? a.re : a.im, y = is_flat ? a.im : a.re, across = fma(-x, ratio, y);
  return quotient(Complex<T>(fma(y, ratio, x), is_flat ? across : -across), fma(smaller, ratio, larger));
}

// In every part.
template <class T> INLINE T not_a_number(T) { return bitcast<float>(0x7fc00000); }
template <class T> INLINE Complex<T> not_a_number(Complex<T>) { return {not_a_number(T()), not_a_number(T())}; }

// A choice between structures would be one between their addresses, which keeps them out of registers.
template <class T> INLINE T chosen(bool first, T a, T b) { return first ? a : b; }
template <class T> INLINE Complex<T> chosen(bool first, Complex<T> a, Complex<T> b) {
  return {first ? a.re : b.re, first ? a.im : b.im};
}
#endif
