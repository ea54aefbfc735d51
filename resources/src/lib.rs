//! Database connections for [`multitrans_sdk::syncpoint`]. Each is behind the feature of its
//! client library, which is re-exported.
#![forbid(unsafe_code)]
#![warn(missing_docs)]

#[cfg(feature = "mysql")]
mod mariadb;
#[cfg(feature = "postgres")]
mod postgresql;

#[cfg(feature = "mysql")]
pub use {mariadb::Mysql, mysql};
#[cfg(feature = "postgres")]
pub use {
    postgres,
    postgresql::{Postgres, PostgresClient},
};
