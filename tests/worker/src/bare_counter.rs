//! The least that a durable count can cost, to benchmark against.

use worker::{
    DurableObject, Env, Request, Response, Result, SqlStorage, State, durable_object, wasm_bindgen,
};

/// One row in SQLite, raised by each request.
#[durable_object(fetch)]
pub struct BareCounter {
    sql: SqlStorage,
}

impl DurableObject for BareCounter {
    fn new(state: State, _: Env) -> Self {
        let sql = state.storage().sql();
        sql.exec(
            "CREATE TABLE IF NOT EXISTS counter (id INTEGER PRIMARY KEY, count INTEGER)",
            None,
        )
        .unwrap();
        Self { sql }
    }

    async fn fetch(&self, _: Request) -> Result<Response> {
        let raise = "INSERT INTO counter VALUES (0, 1) ON CONFLICT DO UPDATE SET count = count + 1 RETURNING count";
        Response::ok(self.sql.exec(raise, None)?.one::<serde_json::Value>()?["count"].to_string())
    }
}

pub(crate) async fn count(env: &Env, key: &str) -> Result<String> {
    let stub = env.durable_object("BARE")?.id_from_name(key)?.get_stub()?;
    stub.fetch_with_str("https://counter.invalid/").await?.text().await
}
