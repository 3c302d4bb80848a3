use serde_json::{Value, json};
use tidegate::{ErrorKind, Guard};

async fn answer(guard: &Guard, user: &str, id: &Value) -> Value {
    let error = match guard.check_key("calls", user, 1).await {
        Ok(_) => return json!({"jsonrpc": "2.0", "id": id, "result": "pong"}),
        Err(error) if error.kind() == ErrorKind::Limited => {
            let wait = error.decision().and_then(|decision| decision.retry_after());
            let seconds = wait.map(|wait| wait.as_secs_f64().ceil());
            json!({"code": -32000, "message": "Rate limited", "data": {"retryAfter": seconds}})
        }
        Err(_) => json!({"code": -32603, "message": "Internal error"}),
    };
    json!({"jsonrpc": "2.0", "id": id, "error": error})
}
