//! Feeds the decoder what a broken broker, or another client's message, might contain.
#![no_main]

use bytes::{Bytes, BytesMut};
use handfast_fuzz::openwire::value::{decode_map, encode_map};
use handfast_fuzz::openwire::{
    Address, Incoming, Packed, WireMessage, body, decode, message_type, split_frame,
};

const LIMIT: usize = 1 << 20;

fn read_frame(frame: Bytes) {
    if let Ok(Incoming::Dispatch(_, Some(dispatch))) = decode(frame) {
        let _ = body::decode(&dispatch.message, LIMIT);
        let _ = Packed::new(&Address::queue("forwarded"), &dispatch.message);
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let mut stream = BytesMut::from(data);
    while let Ok(Some(frame)) = split_frame(&mut stream, LIMIT) {
        read_frame(frame);
    }

    let data = Bytes::copy_from_slice(data);
    read_frame(data.clone());
    for kind in [message_type::TEXT, message_type::BYTES, message_type::MAP] {
        for compressed in [false, true] {
            let message = WireMessage {
                kind,
                compressed,
                content: Some(data.clone()),
                ..WireMessage::default()
            };
            let _ = body::decode(&message, LIMIT);
        }
    }

    // Bytes are compared, since NaN differs from itself.
    if let Ok(written) = decode_map(data).and_then(|map| encode_map(&map)) {
        let again = decode_map(written.clone()).and_then(|map| encode_map(&map));
        assert_eq!(again, Ok(written));
    }
});
