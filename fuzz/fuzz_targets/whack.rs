#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ikeep_fuzz::whack::run(data));
