//! One program for all the tests, since each takes a while to link.

mod calling;
mod mail;
