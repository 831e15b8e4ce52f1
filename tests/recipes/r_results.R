# Writes the values that test_scales.py compares with: Rscript r_results.R > r_results.json
suppressMessages({library(glmnet); library(glasso)})
set.seed(1)
n <- 30
X <- round(sweep(matrix(rnorm(n * 4), n) + 0.5 * rnorm(n) + 0.7, 2, c(1, 3, 0.5, 2), "*"), 2)
y <- round(as.vector(X %*% c(1.5, -0.6, 0, 0.1)) + 2 + rnorm(n), 2)
weights <- round(exp(rnorm(n)), 2)
labels <- 1 * (y + rnorm(n) > median(y))
factors <- c(0.5, 2, 1, 3)
folds <- rep(1:3, c(5, 9, 16))
lambdas <- c(2, 1.2, 0.8, 0.5, 0.3, 0.2, 0.1, 0.03)

write_entry <- function(name, values) {
  cat(sprintf(',\n"%s": [%s]', name, paste(sprintf("%.10g", values), collapse = ", ")))
}

cat(sprintf('{\n"versions": "glmnet %s, glasso %s"', packageVersion("glmnet"), packageVersion("glasso")))
for (name in c("X", "y", "weights", "labels", "factors", "folds", "lambdas")) write_entry(name, t(get(name)))

cases <- expand.grid(family = c("gaussian", "binomial"), alpha = c(1, 0.4), weights = 0:1,
                     factors = 0:1, intercept = 0:1, standardize = 0:1, stringsAsFactors = FALSE)
for (case in split(cases, seq_len(nrow(cases)))) {
  fit <- glmnet(X, if (case$family == "gaussian") y else labels, family = case$family,
                alpha = case$alpha, lambda = 0.08, weights = weights^case$weights,
                penalty.factor = factors^case$factors, intercept = case$intercept == 1,
                standardize = case$standardize == 1, thresh = 1e-22, maxit = 1e7)
  write_entry(paste(case, collapse = " "), as.vector(coef(fit)))
}
for (power in 0:1) {
  cv <- cv.glmnet(X, y, weights = weights^power, lambda = lambdas, foldid = folds, thresh = 1e-22)
  write_entry(paste("cv", power), c(cv$cvm, cv$cvsd, cv$lambda.min, cv$lambda.1se))
}
write_entry("glasso", glasso(cov(X), 0.3, thr = 1e-14)$wi)
write_entry("glasso off-diagonal", glasso(cov(X), 0.3, thr = 1e-14, penalize.diagonal = FALSE)$wi)
cat("\n}\n")
