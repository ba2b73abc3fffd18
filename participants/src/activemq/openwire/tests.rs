//! Seeded properties of the decoder. A failure names its seed.

use std::io::Write;

use bytes::{BufMut, Bytes, BytesMut};
use flate2::Compression;
use flate2::write::ZlibEncoder;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::body::{self, Content};
use super::primitive::Writer;
use super::types::tag;
use super::value::{Map, Primitive, decode_map, encode_map};
use super::*;

const LIMIT: usize = 1 << 20;

fn for_each_seed(seeds: u64, check: impl Fn(&mut StdRng) + std::panic::RefUnwindSafe) {
    for seed in 0..seeds {
        let run = std::panic::catch_unwind(|| check(&mut StdRng::seed_from_u64(seed)));
        assert!(run.is_ok(), "seed {seed}");
    }
}

fn some_bytes(rng: &mut StdRng) -> Bytes {
    (0..rng.random_range(0..40))
        .map(|_| rng.random::<u8>())
        .collect()
}

fn some_text(rng: &mut StdRng) -> String {
    let letters = ['a', '\0', 'ż', '€', '🦀', rng.random()];
    let length = rng.random_range(0..12);
    (0..length)
        .map(|_| letters[rng.random_range(0..letters.len())])
        .collect()
}

fn some_map(rng: &mut StdRng, depth: usize) -> Map {
    (0..rng.random_range(0..5))
        .map(|_| (some_text(rng), some_value(rng, depth)))
        .collect()
}

fn some_value(rng: &mut StdRng, depth: usize) -> Primitive {
    match rng.random_range(0..if depth < 3 { 13 } else { 11 }) {
        0 => Primitive::Null,
        1 => Primitive::Bool(rng.random()),
        2 => Primitive::Byte(rng.random()),
        3 => Primitive::Char(rng.random()),
        4 => Primitive::Short(rng.random()),
        5 => Primitive::Int(rng.random()),
        6 => Primitive::Long(rng.random()),
        7 => Primitive::Double(rng.random()),
        8 => Primitive::Float(rng.random()),
        9 => Primitive::String(some_text(rng)),
        10 => Primitive::Bytes(some_bytes(rng)),
        11 => Primitive::Map(some_map(rng, depth + 1)),
        _ => Primitive::List((0..3).map(|_| some_value(rng, depth + 1)).collect()),
    }
}

fn deflate(plain: &[u8]) -> Vec<u8> {
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(plain).unwrap();
    encoder.finish().unwrap()
}

fn with_body(content: &Content, compressed: bool) -> WireMessage {
    let (kind, plain, prefix) = match content {
        Content::Text(text) => (message_type::TEXT, body::encode_text(text).unwrap(), vec![]),
        Content::Map(map) => (message_type::MAP, encode_map(map).unwrap(), vec![]),
        Content::Bytes(bytes) => {
            let length = (bytes.len() as u32).to_be_bytes();
            (message_type::BYTES, bytes.clone(), length.to_vec())
        }
    };
    let content = match compressed {
        true => [prefix, deflate(&plain)].concat().into(),
        false => plain,
    };
    WireMessage {
        kind,
        content: Some(content),
        compressed,
        ..WireMessage::default()
    }
}

fn some_message(rng: &mut StdRng) -> (Content, WireMessage) {
    let content = match rng.random_range(0..3) {
        0 => Content::Text(some_text(rng)),
        1 => Content::Bytes(some_bytes(rng)),
        _ => Content::Map(some_map(rng, 0)),
    };
    let message = WireMessage {
        group: rng.random_bool(0.5).then(|| some_text(rng)),
        correlation_id: rng.random_bool(0.5).then(|| some_text(rng)),
        expiration: rng.random(),
        priority: rng.random(),
        reply_to: rng.random_bool(0.5).then(|| Address {
            topic: rng.random(),
            temporary: rng.random(),
            name: some_text(rng),
        }),
        timestamp: rng.random(),
        jms_type: rng.random_bool(0.5).then(|| some_text(rng)),
        properties: Some(encode_map(&some_map(rng, 0)).unwrap()),
        ..with_body(&content, rng.random())
    };
    (content, message)
}

fn command(kind: u8) -> BytesMut {
    BytesMut::from(&[kind, 0, 0, 0, 0, 0][..])
}

/// The frame in which a broker would deliver `message` to consumer 7, for the third time.
fn dispatch_of(message: &WireMessage) -> Bytes {
    let mut encoder = Encoder::new("ID:c".into());
    let packed = Packed::new(&Address::queue("q"), message).unwrap();
    encoder.send(None, &TxId::Local(1), &packed).unwrap();
    let send = encoder.take();
    assert!(send.len() <= packed.frame_size());

    let mut frame = command(tag::MESSAGE_DISPATCH);
    frame.put_object(tag::CONSUMER_ID);
    frame.put_string(Some("ID:c")).unwrap();
    frame.put_i64(1);
    frame.put_i64(7);
    frame.put_slice(packed.queue().unwrap());
    frame.put_bool(true);
    frame.put_slice(&send[4..]);
    frame.put_i32(2);
    frame.freeze()
}

fn decode_fully(frame: Bytes) -> Result<()> {
    if let Incoming::Dispatch(_, Some(dispatch)) = decode(frame)? {
        let properties = dispatch.message.properties.clone().map(decode_map);
        body::decode(&dispatch.message, LIMIT)?;
        properties.transpose()?;
    }
    Ok(())
}

#[test]
fn any_message_survives_the_round_trip() {
    for_each_seed(1000, |rng| {
        let (content, message) = some_message(rng);
        let Ok(Incoming::Dispatch(7, Some(dispatch))) = decode(dispatch_of(&message)) else {
            panic!("not a dispatch");
        };
        assert_eq!((&*dispatch.id, dispatch.redeliveries), ("ID:c:1:1:1", 2));
        assert_eq!(dispatch.message, message);
        assert_eq!(body::decode(&message, LIMIT), Ok(Some(content)));
    });
}

#[test]
fn a_frame_that_is_cut_short_anywhere_is_refused() {
    for_each_seed(100, |rng| {
        let frame = dispatch_of(&some_message(rng).1);
        for length in 0..frame.len() {
            assert_eq!(decode(frame.slice(..length)), Err(CodecError::Truncated));
        }
    });
}

#[test]
fn a_compressed_body_that_is_cut_short_is_refused_or_whole() {
    for_each_seed(200, |rng| {
        let content = some_message(rng).0;
        let mut message = with_body(&content, true);
        let whole = message.content.clone().unwrap();
        for length in 1..whole.len() {
            message.content = Some(whole.slice(..length));
            if let Ok(read) = body::decode(&message, LIMIT) {
                assert_eq!(read.as_ref(), Some(&content));
            }
        }
    });
}

#[test]
fn damaged_and_random_frames_never_panic() {
    for_each_seed(500, |rng| {
        let frame = dispatch_of(&some_message(rng).1);
        for _ in 0..40 {
            let mut damaged = frame.to_vec();
            for _ in 0..rng.random_range(1..4) {
                let index = rng.random_range(0..damaged.len());
                damaged[index] = [0, 1, 0x7f, 0xff, rng.random()][rng.random_range(0..5)];
            }
            let _ = decode_fully(damaged.into());
            let _ = decode_fully(
                [&command(rng.random_range(0..35))[..], &some_bytes(rng)]
                    .concat()
                    .into(),
            );
        }
    });
}

#[test]
fn frames_are_found_however_the_bytes_arrive() {
    for_each_seed(200, |rng| {
        let frames: Vec<_> = (0..5).map(|_| some_bytes(rng)).collect();
        let mut stream = BytesMut::new();
        frames
            .iter()
            .for_each(|frame| stream.put_long(frame).unwrap());
        let (mut buffer, mut found) = (BytesMut::new(), Vec::new());
        for piece in stream.chunks(rng.random_range(1..50)) {
            buffer.put_slice(piece);
            found.extend(std::iter::from_fn(|| {
                split_frame(&mut buffer, LIMIT).unwrap()
            }));
        }
        assert_eq!(found, frames);
    });
}

#[test]
fn a_frame_past_the_limit_is_refused_by_its_length_alone() {
    let split = |length: usize| split_frame(&mut (length as u32).to_be_bytes()[..].into(), LIMIT);
    assert_eq!(split(LIMIT), Ok(None));
    for length in [LIMIT + 1, u32::MAX as usize] {
        assert!(matches!(
            split(length),
            Err(CodecError::TooLarge { limit: LIMIT, .. })
        ));
    }
}

#[test]
fn a_body_that_inflates_past_the_limit_is_refused() {
    let zeros = |count| with_body(&Content::Bytes(vec![0; count].into()), true);
    assert!(body::decode(&zeros(LIMIT), LIMIT).is_ok());
    let bomb = body::decode(&zeros(LIMIT + 1), LIMIT);
    assert!(matches!(
        bomb,
        Err(CodecError::TooLarge { limit: LIMIT, .. })
    ));
}

#[test]
fn nesting_and_counts_are_limited() {
    let lists = |depth| {
        let map = [
            &[0, 0, 0, 1, 0, 0][..],
            &[12, 0, 0, 0, 1].repeat(depth),
            &[0],
        ]
        .concat();
        decode_map(map.into())
    };
    assert!(encode_map(&lists(MAX_DEPTH).unwrap()).is_ok());
    assert_eq!(lists(MAX_DEPTH + 1), Err(CodecError::TooDeep));
    assert_eq!(lists(1_000_000), Err(CodecError::TooDeep));
    assert_eq!(
        decode_map(vec![0x7f, 0xff, 0xff, 0xff].into()),
        Err(CodecError::TooMany)
    );

    // A broker whose peers have peers, without end.
    let mut peers = command(tag::BROKER_INFO);
    peers.put_slice(&[0, 0, 1, 0, 1, 1, tag::BROKER_INFO, 0, 0, 0, 0, 0].repeat(100_000));
    assert_eq!(decode(peers.freeze()), Err(CodecError::TooDeep));
}

#[test]
fn a_list_of_branches_whose_count_wrapped_is_not_taken_for_a_short_one() {
    let mut reply = command(tag::ARRAY_RESPONSE);
    reply.put_slice(&[0, 0, 0, 1, 1, 0, 0]);
    assert_eq!(
        decode(reply.clone().freeze()),
        Ok(Incoming::Reply(1, Reply::Xids(vec![])))
    );
    reply.put_slice(&[1, tag::XA_TRANSACTION_ID, 0, 0, 0, 0, 0, 0].repeat(1 << 16));
    assert!(decode(reply.freeze()).is_err());
}

#[test]
fn text_is_written_as_java_reads_it() {
    let modified = b"\0\0\0\x08\xc0\x80\xed\xa0\xbe\xed\xb6\x80";
    assert_eq!(body::encode_text("\0🦀").unwrap(), modified[..]);
    let long = vec![("k".to_owned(), Primitive::String("🦀".repeat(20_000)))];
    assert_eq!(decode_map(encode_map(&long).unwrap()), Ok(long));
}
