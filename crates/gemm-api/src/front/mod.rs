//! The caller's side of the C table: libraries, devices, and what lives on a device.

mod aligned;
mod call;
mod complex;
mod compose;
mod copy;
mod decode;
mod device;
mod gate;
mod groups;
mod library;
mod loader;
mod once;
mod resident;
mod routing;
mod scratch;
mod storage;
mod stream;
mod weights;

pub(crate) use call::call;
pub use compose::activate;
pub use device::{Device, Report};
pub use library::Library;
pub use resident::DeviceMatrix;
pub(crate) use storage::Storage;
pub use stream::Stream;
pub(crate) use weights::Quantised;
pub use weights::Weights;
