//! GGUF files, whole, cut short and damaged.

use crossgemm_api::{Matrix, Result};
use crossgemm_formats::{Checkpoint, Weight};
use proptest::prelude::*;

use crate::{assert_refused, seeded};

fn text(text: &str) -> Vec<u8> {
    [&text.len().to_le_bytes(), text.as_bytes()].concat()
}

fn words<const N: usize>(words: [u32; N]) -> Vec<u8> {
    words.into_iter().flat_map(u32::to_le_bytes).collect()
}

/// The name, sides (the fastest first), type and place of a tensor.
fn entry(name: &str, sides: &[u64], dtype: u32, place: u64) -> Vec<u8> {
    let mut bytes = [text(name), words([sides.len() as u32])].concat();
    bytes.extend(sides.iter().flat_map(|side| side.to_le_bytes()));
    [bytes, words([dtype]), place.to_le_bytes().into()].concat()
}

/// A file with a vocabulary, an alignment of 64, these tensors, and two blocks of Q8_0 for their data.
/// The blocks have the scales 1 and 2, and codes that count up from 0.
fn file(entries: &[Vec<u8>]) -> Vec<u8> {
    let vocabulary = [text("tokens"), words([9, 8, 2, 0]), text("a"), text("é")].concat();
    let alignment = [text("general.alignment"), words([4, 64])].concat();
    let counts = words([3, entries.len() as u32, 0, 2, 0]);
    let mut bytes = [b"GGUF".into(), counts, vocabulary, alignment, entries.concat()].concat();
    bytes.resize(bytes.len().next_multiple_of(64), 0);
    for scale in [0x3c, 0x40] {
        bytes.extend([0, scale].into_iter().chain(0..32));
    }
    bytes
}

fn whole() -> Vec<u8> {
    file(&[entry("w", &[32, 2], 8, 0)])
}

fn read(bytes: &[u8], name: &str) -> Result<Matrix<f32>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    // SAFETY: the file is this test's own.
    let checkpoint = unsafe { Checkpoint::open(&file) }?;
    checkpoint.list()?;
    checkpoint.weight(name)?.decode()
}

#[test]
fn a_weight_has_its_rows_and_a_stack_its_experts() {
    let rows = Vec::from_iter((0..64).map(|at| (at % 32 * (1 + at / 32)) as f32));
    assert_eq!(read(&whole(), "w").unwrap().as_slice(), rows);
    let stack = file(&[entry("w", &[32, 1, 2], 8, 0)]);
    assert_eq!(read(&stack, "w[1]").unwrap().as_slice(), &rows[32..]);
    assert_refused(read(&stack, "w[2]"), "no expert 2");
    assert_refused(read(&stack, "v"), "the tensors are");
}

#[test]
fn a_file_that_is_cut_anywhere_is_refused() {
    let bytes = whole();
    for len in 8..bytes.len() {
        assert_refused(read(&bytes[..len], "w"), "is truncated");
    }
}

#[test]
fn a_lying_header_is_refused_with_the_cause() {
    for (entries, cause) in [
        (vec![entry("w", &[32, 3], 8, 0)], "is truncated"),
        (vec![entry("w", &[33, 1], 8, 0)], "blocks"),
        (vec![entry("w", &[32, 1], 8, 32)], "multiple of 64"),
        (vec![entry("w", &[1 << 40, 1 << 40], 8, 0)], "damaged"),
        (vec![entry("w", &[32, 1], 8, 0); 2], "two tensors"),
        (vec![entry("w", &[32, 1], 8, 0), entry("v", &[1], 0, 0)], "overlaps"),
        (vec![entry("w", &[32, 1], 99, 0)], "ggml type 99"),
        (vec![entry("w", &[256, 1], 16, 0)], "IQ2_XXS"),
    ] {
        assert_refused(read(&file(&entries), "w"), cause);
    }
    for (place, word, cause) in
        [(4, 1, "version 1"), (4, 3 << 24, "big-endian"), (12, 9, "tensors")]
    {
        let mut bytes = whole();
        bytes[place..place + 4].copy_from_slice(&words([word]));
        assert_refused(read(&bytes, "w"), cause);
    }
}

proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn a_damaged_file_is_refused_or_read_within_its_bytes(
        changes in prop::collection::vec((4..192usize, prop_oneof![0..45u8, Just(255), any::<u8>()]), 1..4),
    ) {
        let mut bytes = whole();
        changes.into_iter().for_each(|(place, byte)| bytes[place] = byte);
        if let Ok(values) = read(&bytes, "w") {
            prop_assert!(values.as_slice().len() <= 2 * bytes.len());
        }
    }
}

#[test]
fn rows_come_in_the_order_that_is_asked_for() {
    let values = Vec::from_iter((0..96).map(|at| at as f32));
    let dense = Weight::dense(&values, &[3, 32]).unwrap();
    for weight in [dense.quantise("int4").unwrap(), dense] {
        let all = weight.decode().unwrap();
        let expected = [2, 0, 2, 1].map(|row| &all.as_slice()[32 * row..][..32]).concat();
        assert_eq!(weight.rows(&[2, 0, 2, 1]).unwrap().decode().unwrap().as_slice(), expected);
        assert_refused(weight.rows(&[3]).and_then(|it| it.decode()), "lacks those rows");
    }
}
