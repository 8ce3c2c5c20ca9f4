//! The messages of the schemas in `proto/`.

#![forbid(unsafe_code)]

macro_rules! packages {
    ($($name:ident),*) => {
        $(pub mod $name {
            include!(concat!(env!("OUT_DIR"), "/", stringify!($name), ".rs"));
        })*
    };
}

packages!(control, health, perfetto, pprof, symbols);

/// The first bytes that a client of the [`control`] protocol sends.
pub const CONTROL_MAGIC: [u8; 8] = *b"heapctl\0";
