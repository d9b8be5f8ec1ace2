//! Runs the Rust examples in the docs.

macro_rules! pages {
    ($($module:ident $path:literal)*) => {$(
        #[cfg(doctest)]
        #[doc = include_str!($path)]
        mod $module {}
    )*};
}

pages! {
    architecture "../docs/architecture.md"
    rust "../docs/rust.md"
    vertices "../docs/vertices.md"
}
