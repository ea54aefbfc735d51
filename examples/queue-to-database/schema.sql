CREATE TABLE stock (item text PRIMARY KEY, on_hand integer NOT NULL CHECK (on_hand >= 0));
CREATE TABLE orders (
    number bigserial PRIMARY KEY,
    customer text,
    item text NOT NULL REFERENCES stock,
    quantity integer NOT NULL
);
INSERT INTO stock VALUES ('paper', 100000), ('ink', 100000), ('tape', 100000);
