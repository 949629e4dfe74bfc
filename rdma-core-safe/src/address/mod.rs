//! How to reach a peer: paths, endpoints and address handles.

mod destination;
mod endpoint;
pub(crate) mod header;
mod path;

pub use destination::Destination;
pub use endpoint::{Endpoint, EndpointId};
pub use path::Path;
