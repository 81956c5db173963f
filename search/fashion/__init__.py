"""A sample of Fashion-MNIST, by Zalando SE. LICENSE here has the credit and the terms."""
