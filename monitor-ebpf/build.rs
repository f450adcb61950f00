//! By default the linker turns each small fill or copy into a call, which costs a stack frame.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if std::env::var("CARGO_CFG_TARGET_ARCH").as_deref() == Ok("bpf") {
        println!("cargo::rustc-link-arg=--disable-expand-memcpy-in-order");
    }
}
