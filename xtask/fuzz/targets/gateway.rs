//! No reply or request makes the gateway panic. How a reply is split changes neither its count nor its masking, the key
//! never gets through, and no admitted path leads out of the upstream's base.
#![no_main]

use moorline_gateway::fuzzing::{BASE, KEY, mask, meter, upstream_urls};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let small = 1 + bytes.len() % 13;
    assert_eq!(meter(bytes, usize::MAX), meter(bytes, small));

    let masked = mask(bytes, usize::MAX);
    assert_eq!(masked, mask(bytes, small));
    assert!(!masked.windows(KEY.len()).any(|window| window == KEY.as_bytes()));

    for url in upstream_urls(bytes) {
        assert!(url.starts_with(BASE), "{url}");
    }
});
