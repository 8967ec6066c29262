//! Resident products beside cuBLASLt.

use anyhow::{Context, Result, ensure};
use crossgemm::{Activation, Precision, bf16, f16};
use crossgemm_benches::{Contender, Number, Report, Row, Shape, interleave};

use crate::Selection;
use crate::workbench::{Form, Fusion, Gpu, Workbench};

/// The length of one timed replay.
pub const SAMPLE_SECONDS: f64 = 2e-3;

/// Times our own choice, the peer and each of `kernels`.
pub fn compare<T: Number, C: Number>(
    bench: &mut Workbench<T, C>,
    shape: &Shape,
    selection: &Selection,
    rounds: usize,
) -> Result<Row> {
    let own = Form { kernel: &selection.force, fusion: selection.fusion, ..Form::default() };
    let mut others: Vec<_> =
        selection.kernel.iter().map(|kernel| (kernel.clone(), Form { kernel, ..own })).collect();
    if selection.batch_invariant {
        others.push(("batch-invariant".to_owned(), Form { batch_invariant: true, ..own }));
    }
    let mut row = compare_forms(bench, shape, own, others, rounds)?;
    let fusion = (own.fusion != Fusion::Plain).then(|| own.fusion.name());
    let drawn = selection.random.map(|_| "random").or(selection.layers.map(|_| "layers"));
    for part in [drawn, fusion.as_deref(), selection.name.as_deref()].into_iter().flatten() {
        row.group = format!("{}, {part}", row.group);
    }
    Ok(row)
}

fn compare_forms<T: Number, C: Number>(
    bench: &mut Workbench<T, C>,
    shape: &Shape,
    own: Form,
    others: Vec<(String, Form)>,
    rounds: usize,
) -> Result<Row> {
    let (matmul, best) = bench.tuned_peer(shape, own.fusion)?;
    let theirs =
        |bench: &mut Workbench<T, C>, call| bench.theirs(shape, own.fusion, &matmul, best, call);
    let kernel = if own.fusion == Fusion::Plain {
        bench.verify(shape, |bench| theirs(bench, 0)).context("cuBLASLt")?;
        bench.verify(shape, |bench| bench.ours(shape, own, 0))?
    } else {
        // Bytes of 0x41 make an old C of about 12 in bf16.
        let ((), expected) = bench.output_of(shape, 0x41, |bench| theirs(bench, 0))?;
        let (kernel, got) = bench.output_of(shape, 0x41, |bench| bench.ours(shape, own, 0))?;
        let pairs = got.iter().zip(&expected).step_by(7).map(|(x, y)| (x.value(), y.value()));
        let (error, size) =
            pairs.fold((0.0, 0.0), |sums, (x, y)| (sums.0 + (x - y).powi(2), sums.1 + y * y));
        ensure!(
            error <= size * (2.0 * C::ROUNDING + 1e-5).powi(2),
            "{shape} differs from the peer's result"
        );
        kernel
    };

    let forms = [("ours".to_owned(), Some(own)), ("cuBLASLt".to_owned(), None)];
    let mut contenders = Vec::new();
    for (name, form) in
        forms.into_iter().chain(others.into_iter().map(|(name, form)| (name, Some(form))))
    {
        if let Some(form) = form.filter(|form| {
            form.fusion == Fusion::Plain && form.epilogue.is_none() && name != "ours"
        }) {
            bench.verify(shape, |bench| bench.ours(shape, form, 0)).context(name.clone())?;
        }
        let call = |bench: &mut Workbench<T, C>, call| match form {
            Some(form) => bench.ours(shape, form, call).map(drop),
            None => theirs(bench, call),
        };
        // SAFETY: the graphs are dropped in this function.
        let graph = unsafe { bench.graph(shape, SAMPLE_SECONDS, call)? };
        contenders.push(Contender::new(name, move || graph.sample()));
    }
    Ok(Row::new(&bench.group(), shape, kernel, &interleave(&mut contenders, rounds)?, 1))
}

pub fn ladder(gpu: &Gpu, rounds: usize, report: &mut Report) -> Result<()> {
    let shapes = ["seed,1,512,2048,1024,kn".parse()?, "square,1,4096,4096,4096,kn".parse()?];
    let mut bench = Workbench::<f16, f16>::new(gpu, &shapes, Precision::Native)?;
    for shape in &shapes {
        for kernel in [
            "wmma-step1",
            "wmma-step2",
            "wmma-step3",
            "wmma-step4",
            "wmma-128x128",
            "wmma-128x256",
            "mma-128x128",
            "mma-128x256",
        ] {
            let row = compare_forms(
                &mut bench,
                shape,
                Form { kernel, ..Form::default() },
                Vec::new(),
                rounds,
            )?;
            report.push(Row { group: kernel.to_owned(), ..row });
        }
    }
    Ok(())
}

/// Each form's ratio is its time over that of the plain product.
pub fn epilogue(gpu: &Gpu, rounds: usize, report: &mut Report) -> Result<()> {
    let mut shapes = Shape::suite("gpu");
    shapes.retain(|shape| shape.class == "prefill");
    let mut bench = Workbench::<bf16, bf16>::new(gpu, &shapes, Precision::Native)?;
    let form = |&activation: &Activation| {
        (format!("bias+{activation}"), Form { epilogue: Some(activation), ..Form::default() })
    };
    for shape in &shapes {
        let forms = Activation::ALL.iter().map(form).collect();
        let row = compare_forms(&mut bench, shape, Form::default(), forms, rounds)?;
        report.push(Row { group: "bf16, epilogue".to_owned(), ..row });
    }
    Ok(())
}
