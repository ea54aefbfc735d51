//! Books an order, such as `paper 3`, and takes its goods out of stock. `count` counts orders.
//!
//! Nothing here guards against repeats. The two statements and the removal of the request from
//! the queue are one transaction. Nor does anything here name the customer: the database knows
//! who has called, and shows only their orders.

use multitrans_resources::Postgres;
use multitrans_sdk::Shell;
use multitrans_sdk::syncpoint::Syncpoint;

fn main() -> multitrans_sdk::Result<()> {
    let shell = Shell::start()?;
    let mut syncpoint = Syncpoint::new(&shell);
    shell.serve(|request| {
        let order = String::from_utf8(request.receive_all()?)?;
        let mut work = syncpoint.begin(request)?;
        let shop = work.resource::<Postgres>("shop")?;
        if order.trim() == "count" {
            let count: i64 = shop.query_one("SELECT count(*) FROM orders", &[])?.get(0);
            return Ok(work.commit_and_reply(format!("{count}\n").as_bytes())?);
        }

        let (item, quantity) = order
            .trim()
            .split_once(' ')
            .ok_or("an order is ITEM QUANTITY")?;
        let quantity = i32::from(quantity.parse::<u16>()?);
        let booked = shop.query_one(
            "INSERT INTO orders (item, quantity) VALUES ($1, $2) RETURNING number",
            &[&item, &quantity],
        )?;
        shop.execute(
            "UPDATE stock SET on_hand = on_hand - $2 WHERE item = $1",
            &[&item, &quantity],
        )?;
        let reply = format!("order {}\n", booked.get::<_, i64>(0));
        Ok(work.commit_and_reply(reply.as_bytes())?)
    })
}
