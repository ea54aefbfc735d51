//! A blocking connection to the shared store.
//!
//! The `postgres` crate has one, but it can't take over a socket that another process has opened.

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use tokio::runtime::Runtime;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Error, Row, Statement};

use super::login::{Login, TIMEOUT};
use crate::store::StoreResult;

pub type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

type Sent = Pin<Box<dyn Future<Output = Result<(), Error>> + Send>>;

pub struct Client {
    client: Arc<tokio_postgres::Client>,
    /// Statements that have been sent, and whose results have not been read.
    pipeline: RefCell<Vec<Sent>>,
    runtime: Runtime,
}

impl Client {
    pub fn connect(login: Login) -> StoreResult<Self> {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        let client = runtime.block_on(login.connect())?;
        let client = Self {
            client: Arc::new(client),
            pipeline: RefCell::default(),
            runtime,
        };
        let timeout = TIMEOUT.as_millis();
        // The tables swing between empty and large, so a query plan must never depend on their
        // size.
        client.batch_execute(&format!(
            "SET search_path = multitrans; SET default_transaction_isolation = 'read committed'; \
             SET statement_timeout = 0; SET lock_timeout = 0; \
             SET idle_in_transaction_session_timeout = {timeout}; SET tcp_user_timeout = {timeout}; \
             SET tcp_keepalives_idle = 1; SET tcp_keepalives_interval = 1; \
             SET enable_seqscan = off; SET enable_bitmapscan = off; SET jit = off; SET plan_cache_mode = force_generic_plan; \
             SELECT set_config('synchronous_commit', 'on', false) \
             WHERE current_setting('synchronous_commit') IN ('off', 'local')"
        ))?;
        Ok(client)
    }

    /// Sends a statement along with the next one that is waited for, which saves a round trip. If
    /// it fails, so does that wait.
    pub fn pipeline<F>(
        &self,
        statement: impl FnOnce(Arc<tokio_postgres::Client>) -> F,
    ) -> Result<(), Error>
    where
        F: Future<Output = Result<(), Error>> + Send + 'static,
    {
        let mut sent: Sent = Box::pin(statement(self.client.clone()));
        // The first poll gives it its place in the connection's order.
        match sent.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(result) => return result,
            Poll::Pending => self.pipeline.borrow_mut().push(sent),
        }
        Ok(())
    }

    /// Drives the connection until `call`, and all statements before it, have ended.
    fn wait<T>(&self, call: impl Future<Output = Result<T, Error>>) -> Result<T, Error> {
        let earlier = async {
            for sent in self.pipeline.take() {
                sent.await?;
            }
            Ok(())
        };
        let (earlier, result) = self.runtime.block_on(async { tokio::join!(earlier, call) });
        earlier.and(result)
    }

    /// Waits for all that has been sent.
    pub fn finish(&self) -> Result<(), Error> {
        self.wait(async { Ok(()) })
    }

    pub fn batch_execute(&self, sql: &str) -> Result<(), Error> {
        self.wait(self.client.batch_execute(sql))
    }

    pub fn prepare(&self, sql: &str) -> Result<Statement, Error> {
        self.wait(self.client.prepare(sql))
    }

    pub fn query(&self, statement: &Statement, values: Values<'_>) -> Result<Vec<Row>, Error> {
        self.wait(self.client.query(statement, values))
    }
}
