//! The simulator's rules for capacities, alignment, fields and memory.

use std::sync::LazyLock;

use crossgemm_api::Result;
use crossgemm_api::backend::{Buffer as _, Queue};

use super::{Rig, assert_says, compile};
use crate::acl::Entry;
use crate::acl::{Buffer, Context, Stream};
use crate::kernel::Kernel;

static RULES: LazyLock<Entry> = LazyLock::new(|| {
    let mut unit = Kernel::Repack.unit();
    unit.files[0] = ("rules.cpp", include_str!("rules.cpp").into());
    compile(&unit).unwrap()
});

/// The kernel of `rules.cpp` with its memory.
pub struct Launch {
    pub stream: Stream,
    pub input: Buffer,
    pub output: Buffer,
}

impl Launch {
    pub fn new(context: &Context) -> Self {
        let [mut input, output] = [(); 2].map(|()| context.buffer(4096).unwrap());
        input.clear().unwrap();
        Self { stream: context.stream().unwrap(), input, output }
    }

    pub fn queue(&self, mistake: i64) -> Result<()> {
        self.queue_from(self.input.address(), mistake)
    }

    fn queue_from(&self, input: usize, mistake: i64) -> Result<()> {
        let (arguments, addresses) = ((&raw const mistake).cast(), [input, self.output.address()]);
        // SAFETY: the simulator checks every access, and the buffers wait for it when dropped.
        unsafe { self.stream.borrow().launch(*RULES, (1, arguments), &addresses) }
    }
}

fn outcome(mistake: i64) -> Result<()> {
    let launch = Launch::new(&Rig::new().context());
    launch.queue(mistake)?;
    launch.stream.synchronize()
}

#[test]
fn each_mistake_is_named_with_its_line() {
    outcome(0).unwrap();
    let expected = [
        "field limit: a tile's valid columns is 0",
        "overflow: 2048 bytes of a 2048-byte tile at 523264, in the 524288 bytes of L1",
        "alignment: a tile's address is 16",
        "in the 65536 bytes of L0A",
        "in the 65536 bytes of L0B",
        "in the 131072 bytes of L0C",
        "unwritten memory: byte 0 of a 4096-byte allocation",
        "out of range: 64 bytes at offset 4034",
        "alignment: TLOAD's address",
        "unwritten memory: the tile in L0",
        "field limit: TLOAD's pitch is 65536",
        "field limit: a flag's id is 6",
        "alignment: TEXTRACT's offset along m or n is 8",
        "field limit: TEXTRACT's column offset is 32",
        "a barrier on the scalar pipe",
        "field limit: the rows of TSTORE's target is 15",
        "out of range",
    ];
    for (words, mistake) in expected.into_iter().zip(1..) {
        let error = assert_says(outcome(mistake), words);
        assert!(error.to_string().contains("rules.cpp:"), "{error}");
    }
}

#[test]
fn a_kernel_cannot_read_host_memory() {
    let (launch, host) = (Launch::new(&Rig::new().context()), vec![0u32; 1024]);
    launch.queue_from(host.as_ptr().addr(), 0).unwrap();
    assert_says(launch.stream.synchronize(), "is not device memory");
}
