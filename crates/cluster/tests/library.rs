//! The library on three ranks. Each test starts itself again under Open MPI's `mpirun`.

#![cfg(all(feature = "ascend", feature = "cpu", feature = "formats"))]

use std::process::Command;

use crossgemm::formats::Weight;
use crossgemm::{ErrorKind, Gemm, Matrix, Precision, Product};
use crossgemm_cluster::Cluster;
use mpi::topology::SimpleCommunicator;

fn on_three_ranks(test: impl FnOnce(&SimpleCommunicator)) {
    if std::env::var_os("OMPI_COMM_WORLD_RANK").is_some() {
        let mpi = crossgemm_cluster::initialize().unwrap();
        let test = std::panic::AssertUnwindSafe(|| test(&mpi.world()));
        // Ending MPI in the usual way would wait for the other ranks.
        return std::panic::catch_unwind(test).unwrap_or_else(|_| std::process::exit(1));
    }
    let output = Command::new("mpirun")
        .envs(include_str!("loopback.env").lines().filter_map(|line| line.split_once('=')))
        .args(["--timeout", "300", "-n", "3"])
        .arg(std::env::current_exe().unwrap())
        .args(["--nocapture", "--exact", std::thread::current().name().unwrap()])
        .output()
        .expect("mpirun is installed");
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && text.matches("1 passed").count() == 3, "{text}");
}

fn numbers(rows: usize, cols: usize) -> Matrix<f32> {
    Matrix::from_vec(rows, cols, (0..rows * cols).map(|i| (i as f32).sin()).collect()).unwrap()
}

#[test]
fn shards_give_the_bits_of_one_device() {
    on_three_ranks(|world| {
        let builder = Cluster::builder().precision(Precision::Reproducible);
        let cluster = builder.backend("cpu,ascend-sim").join(world).unwrap();
        assert_eq!(cluster.device().name(), ["cpu:0", "ascend-sim:0", "cpu:0"][cluster.rank()]);
        let (a, b, is_root) = (numbers(500, 96), numbers(96, 96), cluster.rank() == 2);
        let weights = cluster.broadcast(2, is_root.then_some(&b)).unwrap();

        let shares = cluster.shares(&weights, a.rows()).unwrap();
        assert_eq!((shares[0].start, shares[2].end), (0, a.rows()));
        assert!(shares[1].len() < shares[0].len().max(shares[2].len()), "{shares:?}");

        let one = Gemm::on("cpu").unwrap().precision(Precision::Reproducible);
        let expected = one.run(&one.run(&a, &b).unwrap(), &b).unwrap();
        for shares in [shares, vec![0..0, 0..499, 499..500]] {
            let rows = shares[cluster.rank()].clone();
            let shard = cluster.scatter(2, is_root.then_some(&a), rows).unwrap();
            let x = cluster.device().upload(&cluster.run(&shard, &weights).unwrap()).unwrap();
            let mut y = cluster.device().zeros::<f32>(shard.rows(), 96).unwrap();
            cluster.execute(Product::new(&x, &weights, &mut y)).unwrap();
            let whole = cluster.gather(1, &y.download().unwrap()).unwrap();
            assert!(whole.as_ref() == (cluster.rank() == 1).then_some(&expected));
        }
    });
}

#[test]
fn quantised_weights_stay_resident_and_give_the_bits_of_one_device() {
    on_three_ranks(|world| {
        let builder = Cluster::builder().precision(Precision::Reproducible);
        let cluster = builder.backend("cpu,ascend-sim").join(world).unwrap();
        let (a, mut values) = (numbers(60, 256), numbers(72, 256).into_vec());
        let keep = |values: &[f32], format: &str| {
            let weight = Weight::dense(values, &[72, 256]).unwrap().quantise(format).unwrap();
            cluster
                .keep_quantised::<f32>(weight.source().unwrap())
                .map(|kept| (kept, weight.decode().unwrap()))
        };
        let (weights, decoded) = keep(&values, "int4").unwrap();
        assert!(weights.bytes() < values.len());

        let one = Gemm::on("cpu").unwrap().precision(Precision::Reproducible);
        let expected = one.run(&a, decoded.view().t()).unwrap();
        for shares in [cluster.shares(&weights, 60).unwrap(), vec![0..7, 7..41, 41..60]] {
            let shard = cluster.scatter(0, Some(&a), shares[cluster.rank()].clone()).unwrap();
            let whole = cluster.gather(0, &cluster.run(&shard, &weights).unwrap()).unwrap();
            assert!(whole.is_none_or(|whole| whole == expected));
        }

        let error = keep(&values, ["int4", "mxfp4"][cluster.rank() / 2]).unwrap_err().to_string();
        assert!(error.contains("disagree on B"), "{error}");
        values[72 * 256 - 1] += cluster.rank() as f32;
        let error = keep(&values, "int4").unwrap_err().to_string();
        assert!(error.contains("disagree on the contents of B"), "{error}");
    });
}

#[test]
fn one_ranks_error_is_every_ranks() {
    on_three_ranks(|world| {
        let error = Cluster::builder().backend("cpu,absent").join(world).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unavailable);
        assert!(error.to_string().starts_with("rank 1 on "), "{error}");

        let cluster = Cluster::builder().backend("cpu,cpu,ascend-sim").join(world).unwrap();
        let (square, own) = (numbers(4, 4), numbers(4, 4 + cluster.rank() / 2));
        let double = Matrix::<f64>::zeros(4, 4).unwrap();
        for (error, cause) in [
            (cluster.keep(&own).err(), "disagree on B"),
            (cluster.run(&own, &square).err(), "rank 2 on "),
            (cluster.run(&double, &double).err(), "ascend-sim:0"),
            (cluster.gather(0, &own).err(), "disagree on the number of columns"),
            (cluster.gather(cluster.rank(), &square).err(), "disagree on the root"),
            (cluster.gather(3, &square).err(), "there are 3 ranks"),
            (cluster.broadcast::<f32>(0, None).err(), "gave no matrix"),
            (cluster.scatter(0, Some(&square), 0..3 + cluster.rank()).err(), "no rows 0..5"),
        ] {
            let error = error.expect(cause).to_string();
            assert!(error.contains(cause), "{error}");
        }
        assert!(cluster.run(&square, &cluster.keep(&square).unwrap()).is_ok());
    });
}

#[test]
fn transfers_may_exceed_32_bit_counts() {
    on_three_ranks(|world| {
        let cluster = Cluster::builder().backend("cpu").join(world).unwrap();
        // Each row starts with its number. The rest stays unwritten, and takes no memory.
        let marked = |rows: usize, cols: usize| {
            let mut matrix = Matrix::<i8>::zeros(rows, cols).unwrap();
            matrix.as_mut_slice().chunks_mut(cols).zip(1..).for_each(|(row, i)| row[0] = i);
            matrix
        };
        let (rows, cols) = (65, 1 << 25);
        let a = marked(rows, cols);
        let wanted = if cluster.rank() == 1 { 0..rows } else { 0..0 };
        let shard = cluster.scatter(0, Some(&a), wanted).unwrap();
        assert!(cluster.rank() != 1 || shard == a);
        drop(shard);

        // More than one chunk, the last of them short.
        let b = marked(70, 1 << 20);
        let weights = cluster.broadcast(0, Some(&b)).unwrap();
        let sums = cluster.run(&Matrix::from_vec(1, 70, vec![1i8; 70]).unwrap(), &weights).unwrap();
        assert_eq!(sums.as_slice()[..2], [70 * 71 / 2, 0]);
        let whole = cluster.gather(2, &b).unwrap();
        assert!(whole.is_none_or(|it| it.as_slice() == b.as_slice().repeat(3)));
    });
}
