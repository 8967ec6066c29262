//! The names under which checkpoints keep the experts of one layer.

/// The tensors of a stack.
pub(crate) enum Stored {
    /// For each expert, the weights whose rows follow each other.
    Apart(Vec<Vec<String>>),
    /// A stack of the gates, and one of up.
    Stacks([String; 2]),
}

/// The name of a stack, and those of one expert's parts: in most models, and in Mixtral.
const FUSED: [(&str, [&[&str]; 2]); 2] = [
    ("gate_up_proj", [&["gate_proj", "up_proj"], &["w1", "w3"]]),
    ("down_proj", [&["down_proj"], &["w2"]]),
];

/// What Transformers calls a module in memory, and in Mixtral's files.
const MODULES: [&str; 2] = [".mlp.", ".block_sparse_moe."];

/// Where the stack `name` is, unless that is a weight which `exists`, or no stack at all.
pub(crate) fn find(name: &str, exists: &dyn Fn(&str) -> bool) -> Option<Stored> {
    if exists(name) {
        return None;
    }
    if name.contains("ffn_gate_up_exps") {
        let stacks =
            ["ffn_gate_exps", "ffn_up_exps"].map(|own| name.replace("ffn_gate_up_exps", own));
        return exists(&stacks[0]).then_some(Stored::Stacks(stacks));
    }
    // An expert that has only some of its parts is missed when those are read.
    let numbered = |patterns: Vec<String>| {
        let own = |expert: usize| {
            Vec::from_iter(patterns.iter().map(|it| it.replace('*', &expert.to_string())))
        };
        let experts =
            Vec::from_iter((0..).map(own).take_while(|parts| parts.iter().any(|it| exists(it))));
        (!experts.is_empty()).then_some(Stored::Apart(experts))
    };
    if name.contains('*') {
        return numbered(vec![name.to_owned()]);
    }
    let (layer, stack) = name.strip_suffix(".weight").unwrap_or(name).rsplit_once('.')?;
    let (_, spellings) = FUSED.iter().find(|row| row.0 == stack)?;
    let layers = [layer.to_owned(), layer.replace(MODULES[0], MODULES[1])];
    let patterns = |layer: &String, parts: &[&str]| {
        parts.iter().map(|part| format!("{layer}.*.{part}.weight")).collect()
    };
    layers
        .iter()
        .find_map(|layer| spellings.iter().find_map(|parts| numbered(patterns(layer, parts))))
}
