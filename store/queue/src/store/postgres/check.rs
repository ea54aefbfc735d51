//! Tries a login for `multitrans check --connect`.

use super::client::Client;
use super::login::Login;
use crate::store::StoreError;

const OBSTACLE: &str = "SELECT CASE \
    WHEN pg_is_in_recovery() THEN 'the server is a standby; name the primary, or both with host=ONE,OTHER' \
    WHEN current_setting('transaction_read_only')::boolean THEN 'the database is read-only; reset default_transaction_read_only' \
    WHEN to_regnamespace('multitrans') IS NOT NULL AND NOT has_schema_privilege(to_regnamespace('multitrans'), 'USAGE') \
        THEN format('the role %I may not use the schema multitrans; log in as its owner', current_user) \
    WHEN to_regclass('store') IS NULL AND NOT has_database_privilege(current_database(), 'CREATE') \
        THEN format('the role may not make the schema multitrans; run: GRANT CREATE ON DATABASE %I TO %I', current_database(), current_user) \
    END";

impl Login {
    /// Connects, and checks that the store could be made or used there. It changes nothing.
    pub fn check(self) -> Result<(), StoreError> {
        let client = Client::connect(self)?;
        let rows = client.query(&client.prepare(OBSTACLE)?, &[])?;
        let obstacle = rows.first().and_then(|row| row.get(0));
        obstacle.map_or(Ok(()), |obstacle| Err(StoreError::Failed(obstacle)))
    }
}
