//! Times a square f32 product whose operands start and end on rank 0: `mpirun -n 3 from_root 2048`.

use std::time::Instant;

use crossgemm_cluster::Cluster;
use crossgemm_cluster::crossgemm::Matrix;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let n: usize = std::env::args().nth(1).ok_or("give the side of the square")?.parse()?;
    let mpi = crossgemm_cluster::initialize()?;
    let cluster = Cluster::join(&mpi.world())?;
    let (rank, size) = (cluster.rank(), cluster.size());
    let square = (rank == 0).then(|| Matrix::from_vec(n, n, vec![1f32; n * n])).transpose()?;

    let start = Instant::now();
    let weights = cluster.broadcast(0, square.as_ref())?;
    let rows = cluster.scatter(0, square.as_ref(), n * rank / size..n * (rank + 1) / size)?;
    let sent = start.elapsed();
    let shard = cluster.run(&rows, &weights)?;
    let computed = start.elapsed();
    if cluster.gather(0, &shard)?.is_some() {
        let (compute, network) = (computed - sent, start.elapsed() - computed + sent);
        println!("compute {:.3} network {:.3}", compute.as_secs_f64(), network.as_secs_f64());
    }
    Ok(())
}
