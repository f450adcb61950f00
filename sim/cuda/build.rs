//! Links the library as NVIDIA links its own: no preload can interpose on its inner references.

fn main() {
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcuda.so.1,-Bsymbolic,-z,nodelete");
}
