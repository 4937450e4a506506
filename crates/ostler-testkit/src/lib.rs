//! What Ostler's tests share: a scripted model server, and a sealed world to run the real program in.

mod model;
mod namespace;
mod replies;
mod world;

pub use model::{Billed, Model, Received, Step};
pub use namespace::with_loopback_only;
pub use world::{Ran, World, eventually, tools};
