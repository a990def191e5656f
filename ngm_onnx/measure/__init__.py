"""A folder for each verb that measures a model. Beside them lies what they share."""
