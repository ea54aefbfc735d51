fn main() {
    // CPI-C fixes the ABI, so the name needs no version. The library has fork and exit handlers,
    // so it must never be unloaded.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libcpic.so,-z,nodelete");
    println!("cargo::rerun-if-changed=build.rs");
}
