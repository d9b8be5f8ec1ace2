use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;
use zellige_data::DType;
use zellige_files::Expect;
use zip::CompressionMethod::{Deflated, Stored};

use crate::{archive, npy, parse, ply, safetensors};

/// Files whose every byte is needed.
fn arrays() -> Vec<(&'static str, Vec<u8>)> {
    let array = npy("'>u2'", "True", "(2, 3)", b"twelve bytes");
    let header = r#"{"__metadata__":{"a":"b"},"w":{"dtype":"F32","shape":[1,2],"data_offsets":[0,8]}}"#;
    vec![
        ("stored.npz", archive(Stored, &[("a.npy", &array)])),
        ("deflated.npz", archive(Deflated, &[("a.npy", &array)])),
        ("a.npy", array),
        ("a.safetensors", safetensors(header, &[1; 8])),
    ]
}

fn samples() -> Vec<(&'static str, Vec<u8>)> {
    let others = [
        ("text.ply", ply("ascii")),
        ("binary.ply", ply("binary_little_endian")),
        ("a.csv", b"# note\r\n\"a\",b\r\n1,2.0\r\n3,4\r\n5,6\r\n".to_vec()),
        ("b.csv", b"Title\n;x;y;name\n0;1,5;2;a\n1;3;4;\n".to_vec()),
        ("a.txt", b"0 1\n1 2\n2 0\n".to_vec()),
    ];
    arrays().into_iter().chain(others).collect()
}

#[test]
fn an_array_that_is_cut_anywhere_is_refused() {
    for (name, bytes) in arrays() {
        parse(name, &bytes, Expect::Any).unwrap();
        for len in 0..bytes.len() {
            assert!(
                parse(name, &bytes[..len], Expect::Any).is_err(),
                "{name} cut to {len} bytes"
            );
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn damage_gives_a_tensor_or_an_error_that_names_the_file(
        (name, mut bytes) in select(samples()),
        edits in vec((any::<Index>(), prop_oneof![any::<u8>(), select(b"0199-,.\n \"(\\\xff")], any::<bool>()), 0..4),
        cut in proptest::option::weighted(0.2, any::<Index>()),
        expect in select(&[Expect::Any, Expect::Floats, Expect::Integers, Expect::Edges, Expect::Points(DType::F32)]),
    ) {
        for (place, byte, insert) in edits {
            let place = place.index(bytes.len());
            if insert { bytes.insert(place, byte) } else { bytes[place] = byte }
        }
        bytes.truncate(cut.map_or(bytes.len(), |cut| cut.index(bytes.len())));
        match parse(name, &bytes, expect) {
            Ok(tensor) => prop_assert!(tensor.len() <= bytes.len()),
            Err(error) => prop_assert!(error.to_string().contains(name)),
        }
    }

    #[test]
    fn a_damaged_archive_never_gives_other_values(
        (name, mut bytes) in select(arrays()[..2].to_vec()),
        place: Index,
        flip in 1..=u8::MAX,
    ) {
        let sound = parse(name, &bytes, Expect::Any).unwrap();
        *place.get_mut(&mut bytes) ^= flip;
        prop_assert!(parse(name, &bytes, Expect::Any).ok().is_none_or(|tensor| tensor == sound));
    }
}
