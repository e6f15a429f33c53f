"""SageMaker training jobs, through boto3 alone."""
