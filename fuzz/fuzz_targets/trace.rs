//! A trace file, and all that is made from one.

#![no_main]

use heapd_profile::{blame, perfetto, pprof};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let Ok(processes) = perfetto::read(bytes) else { return };
    processes.iter().for_each(|process| blame::add_call_sites(process, &mut Default::default()));
    pprof::write(&processes, Default::default(), std::io::sink()).unwrap();
    assert_eq!(perfetto::read(&perfetto::to_bytes(&processes)).unwrap().len(), processes.len());
});
