//! Each argument struct and code in `arguments.rs` and `kernel.rs` matches its twin in `kernels/`.

use std::any::type_name_of_val;
use std::mem::offset_of;

use crossgemm_api::DType;

use super::{assert_says, compile};
use crate::kernel::*;

fn capitalised(word: &str) -> String {
    word.split('_').map(|part| part[..1].to_uppercase() + &part[1..]).collect()
}

fn field(owner: &str, name: &str, offset: usize, rust_type: &str) -> String {
    let mut words = name.split('_');
    let name = words.next().unwrap().to_owned() + &words.map(capitalised).collect::<String>();
    let twin = match rust_type {
        "i64" => "int64_t",
        "[i64; 3]" => "int64_t[3]",
        "f32" => "float",
        other => other.rsplit("::").next().unwrap(),
    };
    format!(
        "offsetof({owner}, {name}) == {offset} && std::is_same_v<decltype({owner}::{name}), {twin}>"
    )
}

/// The conditions on a struct's twin. It does not compile unless it lists every field.
macro_rules! twin {
    ($name:ident: $($field:ident)+) => {{
        // SAFETY: the structs hold only numbers.
        let $name { $($field),+ } = unsafe { std::mem::zeroed() };
        let name = stringify!($name);
        vec![
            format!("sizeof({name}) == {}", size_of::<$name>()),
            $(field(name, stringify!($field), offset_of!($name, $field), type_name_of_val(&$field))),+
        ]
    }};
}

fn assert_holds(kernel: Kernel, conditions: &[String]) {
    let mut unit = kernel.unit();
    let source = unit.files[0].1.to_mut();
    *source += "#include <stddef.h>\nusing namespace crossgemm;\n";
    source.extend(conditions.iter().map(|it| format!("static_assert({it}, \"{it}\");\n")));
    compile(&unit).unwrap();
}

#[test]
fn argument_structs_and_codes_match() {
    let gemm = [
        twin!(MatrixLayout: dtype row_pitch batch_pitch),
        twin!(InputLayout: by_columns is_nz line_pitch segment_pitch batch_pitch),
        twin!(Groups: ends_pitch first_slot slots),
        twin!(GemmArgs:
            batch m n k a b c has_bias bias_pitch relu groups b_by_slot splits split_depth
            split_pitch step_k cores group_m grid_m core_tiles_m core_tiles_n),
        vec![format!("kSegment == {SEGMENT}")],
    ];
    assert_holds(Kernel::Gemm(DType::F16, BLOCKS[0]), &gemm.concat());
    let epilogue = [
        twin!(ScaleLayout: batch_pitch k_pitch pitch first step block),
        twin!(FactorLayout: sums bias scale),
        twin!(EpilogueArgs:
            batch m n groups gate up splits split_bytes row_scale old residual out activation
            is_gated blocks alpha beta),
    ];
    assert_holds(Kernel::Epilogue, &epilogue.concat());
    let widen = twin!(WidenArgs:
            batch k lines groups m codes out scale k_runs_across codes_per_byte scale_length
            blocks);
    assert_holds(Kernel::Widen, &widen);
    let route = twin!(RouteArgs: tokens top_k experts token_pitch pair_pitch);
    assert_holds(Kernel::Route, &route);
    let gather = twin!(GatherArgs: m n terms source out blocks);
    assert_holds(Kernel::Gather, &gather);
    let mut reorder = twin!(ReorderArgs: batch m k span groups source picks out adds blocks);
    reorder.push(format!("kSpan == {REORDER_SPAN} && kHead == {REORDER_HEAD}"));
    assert_holds(Kernel::Reorder, &reorder);

    let mut rest = twin!(RepackArgs: extent source_pitch target_pitch width burst blocks);
    let types = TYPES.iter().map(|dtype| dtype.name()).chain(["types"]).enumerate();
    let activations = ACTIVATIONS.iter().map(|it| it.name()).chain(["activations"]).enumerate();
    rest.extend(
        types.chain(activations).map(|(code, name)| format!("k{} == {code}", capitalised(name))),
    );
    assert_holds(Kernel::Repack, &rest);
}

#[test]
fn a_new_type_or_activation_does_not_compile_until_the_kernels_handle_it() {
    let cube = Kernel::Gemm(DType::F16, BLOCKS[0]);
    for (kernel, count) in
        [(cube, "kTypes"), (Kernel::Epilogue, "kTypes"), (Kernel::Epilogue, "kActivations")]
    {
        let mut unit = kernel.unit();
        unit.files[1].1 = unit.files[1].1.replace(count, &format!("kNew, {count}")).into();
        assert_says(compile(&unit), "handle the new");
    }
    assert_says(compile(&Kernel::Gemm(DType::F64, BLOCKS[0]).unit()), "handle the new");
}
