CREATE TABLE stock (item text PRIMARY KEY, on_hand integer NOT NULL CHECK (on_hand >= 0));
CREATE TABLE orders (
    number bigserial PRIMARY KEY,
    customer text NOT NULL DEFAULT current_setting('multitrans.user'),
    item text NOT NULL REFERENCES stock,
    quantity integer NOT NULL
);
INSERT INTO stock VALUES ('paper', 100000), ('ink', 100000), ('tape', 100000);

-- The TP logs in as `shop`, which owns no table. It sees, and can add, only its caller's orders.
CREATE ROLE shop LOGIN;
GRANT SELECT, UPDATE ON stock TO shop;
GRANT SELECT, INSERT ON orders TO shop;
GRANT USAGE ON orders_number_seq TO shop;
ALTER TABLE orders ENABLE ROW LEVEL SECURITY;
CREATE POLICY own_orders ON orders USING (customer = current_setting('multitrans.user'));
