#![no_main]

libfuzzer_sys::fuzz_target!(|data: &[u8]| ikeep_fuzz::ipsec_conf::run(data));
