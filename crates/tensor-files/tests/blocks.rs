//! Reading parts of a file, and writing one file in parts.

use std::path::Path;

use crossgemm_api::{DType, Layout};
use crossgemm_broadcast::Strided;
use crossgemm_tensor_files::{Draft, Tensor, Writer};

/// A file in which each element is its own offset.
fn counting(path: &Path, shape: &[usize]) -> Tensor {
    let values: Vec<i32> = (0..shape.iter().product::<usize>() as i32).collect();
    let draft = Draft::create(path, DType::I32, shape, &[]).unwrap();
    draft.writer().write_at(0, bytemuck::cast_slice(&values)).unwrap();
    draft.commit().unwrap();
    Tensor::open(path).unwrap()
}

fn offsets(first: usize, layout: Layout) -> Vec<usize> {
    Strided::from(layout).axes().fold(vec![first], |firsts, (len, stride)| {
        let along = |first| (0..len).map(move |i| first + i * stride as usize);
        firsts.into_iter().flat_map(along).collect()
    })
}

#[test]
fn any_block_is_read_densely() {
    let folder = tempfile::tempdir().unwrap();
    let tensor = counting(&folder.path().join("a:b.safetensors:dense/kernel:0"), &[300, 400]);
    for (first, layout, count) in [
        (0, Layout::row_major(300, 400), 120_000),
        (7, Layout::strided(300, 3, 400, 1), 900),
        (7, Layout::strided(3, 30, 1, 4000), 90),
        (1, Layout::strided(100, 7, 400, 2).batched(3, 40_000), 2100),
        (5, Layout::strided(4, 5, 50, 1000).batched(6, 1), 120),
        (5, Layout::row_major(4, 5).batched(9, 0), 20),
        (0, Layout::row_major(0, 5), 0),
    ] {
        let (buffer, dense) = tensor.read(first, layout, DType::F64).unwrap();
        let values: &[f64] = bytemuck::cast_slice(&buffer);
        let read: Vec<_> = offsets(0, dense).iter().map(|&at| values[at] as usize).collect();
        assert_eq!((values.len(), read), (count, offsets(first, layout)), "{layout:?}");
    }
    assert!(tensor.read(1, Layout::row_major(300, 400), DType::F64).is_err());
    let unfit = tensor.read(0, Layout::row_major(1, 400), DType::I8).unwrap_err();
    assert!(unfit.to_string().ends_with("holds 128, which is not an i8 value"));
}

#[test]
fn a_part_is_mapped_if_it_needs_no_conversion() {
    let folder = tempfile::tempdir().unwrap();
    let tensor = counting(&folder.path().join("a.npy"), &[100, 100]);
    // SAFETY: nothing else knows the file.
    let map = |elements, dtype| unsafe { tensor.map(elements, dtype) };
    assert_eq!(
        bytemuck::cast_slice::<u8, i32>(&map(5001..5003, DType::I32).unwrap()),
        [5001, 5002]
    );
    assert!(map(0..1, DType::F32).is_none());
    assert!(map(9999..10_001, DType::I32).is_none());
}

#[test]
fn several_writers_fill_one_file() {
    let folder = tempfile::tempdir().unwrap();
    for (name, is_published) in [("c.npy", false), ("c.safetensors", true)] {
        let path = folder.path().join(name);
        let mut draft = Draft::create(&path, DType::I8, &[2, 2], &[]).unwrap();
        if is_published {
            draft.publish().unwrap();
        }
        let other = Writer::join(&draft.address(), &path).unwrap();
        other.write_at(2, &[3, 4]).unwrap();
        other.sync().unwrap();
        draft.writer().write_at(0, &[1, 2]).unwrap();
        assert!(other.write_at(3, &[9, 9]).is_err());
        assert!(!path.exists());
        draft.commit().unwrap();

        drop(Draft::create(&path, DType::F64, &[9], &[]).unwrap());
        let read = Tensor::open(&path).unwrap().read(0, Layout::row_major(2, 2), DType::I8);
        assert_eq!(*read.unwrap().0, [1, 2, 3, 4]);
    }
    assert_eq!(folder.path().read_dir().unwrap().count(), 2);
}

#[test]
fn a_draft_larger_than_the_disk_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let error = Draft::create(folder.path().join("c.npy"), DType::I8, &[1 << 60], &[]).unwrap_err();
    assert!(error.to_string().contains("c.npy needs 1.0 EiB, but its disk has"), "{error}");
    assert_eq!(folder.path().read_dir().unwrap().count(), 0);
}
